"""The empirical NTK of any torch module, read from autograd's graph of one forward pass."""
