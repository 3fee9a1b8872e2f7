"""The named variables of a network, from statistics and theory."""
