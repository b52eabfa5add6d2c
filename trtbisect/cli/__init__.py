"""The command line: arguments, progress and exit codes."""

from trtbisect.cli.app import main

__all__ = ["main"]
