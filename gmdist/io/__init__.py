"""Users' files: tables, arrays and data sets."""
