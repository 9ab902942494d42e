"""Sharding propagation: deciding the layouts of an op's operands and results. Nothing here communicates."""
