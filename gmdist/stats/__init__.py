"""Mergeable statistics of any samples. Nothing here knows what a network is."""
