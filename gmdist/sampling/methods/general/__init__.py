"""Any layers, each through its own forward pass."""
