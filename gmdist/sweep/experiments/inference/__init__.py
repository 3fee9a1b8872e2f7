"""Sweeps of Bayesian inference, and of trained networks."""
