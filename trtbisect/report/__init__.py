"""The files that a reduction hands back."""
