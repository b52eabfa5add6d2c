"""onnxruntime's RotaryEmbedding."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.rotary import rotated
from trtbisect.rewrites.tools.shaping import ints
from trtbisect.rewrites.tools.splice import Declined, Splice
from trtbisect.rewrites.tools.tensor_types import MICROSOFT, rank_of


@rewrite("Replaced {nodes} with Gather, Mul and Add.", f"{MICROSOFT}.RotaryEmbedding")
def spell_out_rotary_embedding(splice: Splice, node: NodeProto) -> None:
    op, (source, positions, cosines, sines), settings = splice.op, node.input, attributes(node)
    rank, table = rank_of(splice, source), splice.dims(cosines)
    if rank not in (3, 4) or not table or not isinstance(table[-1], int) or settings.get("is_packed_batching"):
        raise Declined("its shapes are not known, or its batches are packed.")
    if settings.get("rotary_embedding_dim") not in (None, 0, 2 * table[-1]):
        raise Declined("its table of angles is wider than the part that it turns.")
    heads = source
    if rank == 3:
        count = settings.get("num_heads")
        heads = op("Reshape", source, ints(0, 0, count, -1) if count else ints(0, 0, -1, 2 * table[-1]))
        heads = op("Transpose", heads, perm=[0, 2, 1, 3])
    if rank_of(splice, positions) != 2:  # It is the position of the first token.
        steps = op("Range", np.array(0), op("Gather", op("Shape", heads), np.array(2)), np.array(1))
        positions = op("Add", op("Reshape", positions, ints(1, 1)), steps)
    result = rotated(splice, heads, positions, (cosines, sines), bool(settings.get("interleaved")))
    if rank == 3:
        result = op("Reshape", op("Transpose", result, perm=[0, 2, 1, 3]), ints(0, 0, -1))
    op("Identity", result, into=node.output[0])
