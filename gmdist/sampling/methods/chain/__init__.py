"""Fast paths for a chain of like dense layers, at any width."""
