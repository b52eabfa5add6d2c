"""The driver: the best case so far, verdicts, the journal and the ordered parallel search."""
