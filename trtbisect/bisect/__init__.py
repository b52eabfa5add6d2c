"""The best case so far."""
