"""Which settings matter, and what makes the model build."""
