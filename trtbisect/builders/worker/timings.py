"""A timing cache that all workers share through a file. repro.py has none."""

from __future__ import annotations

import contextlib
import os

from .build import Session

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class CachingSession(Session):
    timing_cache: str | None = None
    """The file for the next build, if it is to have a cache."""

    def serialize(self, network: Any, config: Any) -> Any:
        path, stored = self.timing_cache, b""
        if path is None:
            return super().serialize(network, config)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            stored = file.read()
        cache = config.create_timing_cache(stored)
        config.set_timing_cache(cache, False)
        plan = super().serialize(network, config)
        timings = cache.serialize()
        # Replaced whole, since this worker may be killed at any moment. A full disk only costs time.
        with contextlib.suppress(OSError):
            with open(f"{path}.{os.getpid()}", "wb") as draft:
                draft.write(timings)
            os.replace(draft.name, path)
        return plan
