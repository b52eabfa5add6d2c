"""Builder settings, and their spelling as flags."""

from trtbisect.settings.flag import Dims, ShapeRange
from trtbisect.settings.table import FLAGS, Settings

__all__ = ["FLAGS", "Dims", "Settings", "ShapeRange"]
