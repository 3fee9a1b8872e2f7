"""Users' own code: finding it by name, reading it, running exactly what was read, and watching it run."""
