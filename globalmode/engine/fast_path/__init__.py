"""Serving a torch function in one hop through Python, by repeating what the router did the first time."""
