"""Bayesian inference with the NNGP kernel, trained finite networks, and data sets."""
