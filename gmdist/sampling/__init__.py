"""Drawing networks, on torch tensors, on any device."""
