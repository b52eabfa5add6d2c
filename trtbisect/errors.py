"""The errors that end a command with a message instead of a traceback."""


class InputError(Exception):
    """Bad usage or input. The message is one line that names the cause and the fix."""


class EnvironmentFault(Exception):
    """The machine or its TensorRT cannot build. The message names the cause and the fix."""
