"""Compiling, checking and launching kernels. Nothing here knows a particular kernel."""
