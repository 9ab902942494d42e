"""Talking to the other ranks, and keeping a record of it."""
