"""Why the build fails and what to do about it."""
