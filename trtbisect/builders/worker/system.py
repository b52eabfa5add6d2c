"""All that differs between Linux and Windows goes through SYSTEM."""

from __future__ import annotations

import sys

from .on_linux import Linux
from .on_windows import Windows

SYSTEM = Windows() if sys.platform == "win32" else Linux()
