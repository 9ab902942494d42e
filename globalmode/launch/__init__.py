"""Starting ranks, watching them, and telling the user how the run went.

`supervise.launch` runs in the launcher and `rank.main` in each rank. Nothing here imports torch
before it has to, so that a mistake on the command line is answered at once.
"""
