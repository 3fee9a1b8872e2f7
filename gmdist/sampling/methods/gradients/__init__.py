"""The general method, followed by a backward pass, for `ntk` and `jacobian_norm`."""
