"""A candidate in, a verdict out."""
