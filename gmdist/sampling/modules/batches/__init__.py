"""Many modules at once, by replaying the tape of one. `proof.py` decides when that is exact."""
