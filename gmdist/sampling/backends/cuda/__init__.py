"""A CUDA card's kernels, in Triton. They use the same counters as the CPU's."""
