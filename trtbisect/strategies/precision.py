"""fp16 and bf16 where the network is strongly typed, and so takes its precision from the model."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from onnx import TensorProto

from trtbisect.bisect.candidate import Candidate
from trtbisect.builders.base import Toolchain
from trtbisect.graph.precision import lower
from trtbisect.settings import Settings


def rewrite_type(settings: Settings, toolchain: Toolchain) -> int | None:
    """The type that the model must be rewritten to, if any."""
    if not toolchain.needs_rewrite(settings):
        return None
    return TensorProto.FLOAT16 if settings.fp16 else TensorProto.BFLOAT16


def as_built(candidate: Candidate, toolchain: Toolchain, keep: Collection[str] = ()) -> Candidate:
    """What the builder gets: the candidate itself, or its rewrite, in which the nodes in `keep` stay fp32."""
    elem_type = rewrite_type(candidate.settings, toolchain)
    if elem_type is None:
        return candidate
    return Candidate.of(lower(candidate.graph, elem_type, keep), replace(candidate.settings, fp16=False, bf16=False))
