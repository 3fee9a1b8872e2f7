"""Figures and the HTML page, from a Dataset of statistics alone."""
