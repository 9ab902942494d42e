"""The leader: one process runs the program, and its followers repeat the commands that it gives the engine.

`session` starts and stops it. `leading` and `following` are the two ends; between them, `packing` turns a
command's arguments into data and `channel` carries that. Plain tensors live on the leader: `copies` brings
them to the followers, and `freshness` tells when they have changed.
"""
