"""`torch.compile` on global tensors and inside a block.

1. `frontend`: the compiler captures the graph that one process would, on whole shapes.
2. `markers`: where the block would split a tensor, the graph gets a marker.
3. `graphs`: AOTAutograd turns it into a functional forward and a backward graph, still on whole shapes.
4. `lowering`: each of those runs through the ordinary dispatch on fake pieces. That leaves the graph of one
   rank, in which boxing is an op, and the user's backend compiles it.

No step communicates or leaves a trace in the ranks' digest, so each rank may take them when it likes.
"""
