"""Users' own code: finding it by name, reading it, and running exactly what was read."""
