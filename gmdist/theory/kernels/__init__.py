"""The kernels of infinitely wide networks."""
