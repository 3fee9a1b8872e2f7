"""The CPU's kernels, in Numba. Vector lanes run across networks."""
