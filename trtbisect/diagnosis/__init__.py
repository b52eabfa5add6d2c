"""Which settings matter, where a failure begins, and who is at fault."""
