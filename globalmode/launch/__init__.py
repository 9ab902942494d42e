"""Starting ranks, watching them, and telling the user how the run went.

`launcher` runs in the process that the user started, and `rank` in each process that it starts. `report` adds
up what the ranks did. Nothing here imports torch before it has to, so that a mistake on the command line is
answered at once.
"""
