"""One build in another process."""
