"""Operators that ONNX defines in terms of others, such as Attention and LayerNormalization."""

import onnx.inliner
from onnx import ModelProto, NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.cut import describe


@rewrite("Spell out in simpler operators {nodes}.")
def expand_composites(splice: Splice, node: NodeProto) -> bool:
    graph, schema = splice.graph, splice.graph.schema(node)
    if not schema or not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return False
    inputs, outputs = list(dict.fromkeys(filter(None, node.input))), list(filter(None, node.output))
    alone = ModelProto(ir_version=graph.model.ir_version, opset_import=graph.model.opset_import)
    alone.graph.node.append(node)
    alone.graph.input.extend(describe(name, graph.facts[name]) for name in inputs)
    alone.graph.output.extend(describe(name, graph.facts[name]) for name in outputs)
    try:
        parts = onnx.inliner.inline_selected_functions(alone, [(node.domain, node.op_type)], False, True).graph
    except (RuntimeError, onnx.checker.ValidationError):
        return False
    if any(part.op_type == node.op_type for part in parts.node):
        return False
    for result, output in zip(splice.inline(parts, inputs), outputs, strict=True):
        splice.op("Identity", result, into=output)
    return True
