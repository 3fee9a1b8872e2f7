"""The ways to draw an ensemble. `choice.py` picks one. Each is exact in law."""
