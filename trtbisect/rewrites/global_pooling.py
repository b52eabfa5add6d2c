"""A global pool over a large image. TensorRT limits the size of a pool's window, but not that of a reduction."""

from __future__ import annotations

from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Splice, Unneeded


@rewrite(
    "Replaced {nodes} with a reduction.", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", fp32=True
)
def reduce_instead_of_pooling(splice: Splice, node: NodeProto) -> None:
    dims, settings = splice.dims(node.input[0]), attributes(node)
    is_plain = not any(settings.get("pads", ())) and settings.get("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    if not dims or not is_plain or any(node.output[1:]) or tuple(settings.get("kernel_shape", dims[2:])) != dims[2:]:
        raise Unneeded("its window is not the whole image.")
    reduction = "ReduceMax" if "Max" in node.op_type else "ReduceMean"
    splice.op(reduction, node.input[0], axes=list(range(2, len(dims))), into=node.output[0])
