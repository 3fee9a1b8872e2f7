"""Draws of users' own torch modules."""
