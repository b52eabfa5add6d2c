"""All that differs between Linux and Windows in the driver. Both modules have the same public names."""

import sys

if sys.platform == "win32":
    from trtbisect.system import windows as native
else:
    from trtbisect.system import linux as native

__all__ = ["native"]
