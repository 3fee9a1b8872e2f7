"""The kinds of sweep. Each turns a point of the grid into a cell that draws and reduces."""
