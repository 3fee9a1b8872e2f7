"""A grid of networks: its spec, plan, store, stages and cluster."""
