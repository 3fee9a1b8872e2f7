"""A program as compiled loops, with 16 pairs of inputs in the lanes of each vector."""
