"""The engine: it computes on pieces and communicates. Other layers use it through `commands` alone.

It decides from specs, never from a rank's own piece, so the same commands lead all ranks to the same
collectives. It lies below autograd: what it returns has no history.
"""
