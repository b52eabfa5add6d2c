"""Functions that propose smaller candidates."""
