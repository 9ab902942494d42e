"""Programs: a module's call, recorded once it recurs and then replayed without running its Python.

1. `calls` sits in `Module.__call__`, and decides with the other ranks whether to replay or to record.
2. `capture` watches one ordinary call. It gives a `graph.Graph` of the torch functions on whole shapes, and
   guards on all that the Python read.
3. `replay` lowers the graph to straight-line Python on this rank's pieces.
"""
