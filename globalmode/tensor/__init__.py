"""The global tensor: its metadata, its memory and its views. `globalmode.dispatch` gives it its ops."""
