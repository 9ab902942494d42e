"""The processes that the launcher starts. They begin in `main.main`."""
