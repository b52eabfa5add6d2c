"""What each step does to the results. The answers are kept, so that a resumed run need not compare again."""

from __future__ import annotations

import hashlib
import json
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnx import TensorProto

from trtbisect.files import write_json
from trtbisect.results.equivalence import Agreement, Equivalence
from trtbisect.results.varied_inputs import Inputs
from trtbisect.trials.candidate import Candidate
from trtbisect.trials.runtime import Runtime
from trtbisect.version import VERSION


class Comparisons:
    def __init__(self, runtime: Runtime, given: Sequence[Inputs], cache: Path) -> None:
        self._runtime, self.given, self._cache = runtime, given, cache
        self._context = hashlib.sha256(pickle.dumps((VERSION, given))).hexdigest()
        self._known: dict[str, Agreement] = {}
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = json.loads(cache.read_bytes())
            self._known = {key: Agreement(same, d and float(d)) for key, (same, d) in stored.items()}

    def between(self, before: Candidate, after: Candidate, *, to_the_end: bool = False) -> Agreement:
        key = hashlib.sha256(repr((self._context, before.digest, after.digest, to_the_end)).encode()).hexdigest()
        if key not in self._known:
            self._known[key] = self._measure(before, after, to_the_end)
            write_json(
                self._cache, {key: [it.same, it.deviation and str(it.deviation)] for key, it in self._known.items()}
            )
        return self._known[key]

    def _measure(self, before: Candidate, after: Candidate, to_the_end: bool) -> Agreement:
        equivalence, asked = Equivalence(self._runtime, before.graph, self.given), after.settings
        agreement = equivalence.of_rewrite(after.graph, to_the_end=to_the_end)
        if asked.bf16 > before.settings.bf16 or asked.fp16 > before.settings.fp16:
            agreement &= equivalence.of_precision(TensorProto.FLOAT16 if asked.fp16 else TensorProto.BFLOAT16)
        return agreement
