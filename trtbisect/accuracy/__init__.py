"""Running engines on real values, and comparing their outputs."""
