"""A module's recorded layers: what is wrong with them, in words, and their figures and table."""
