"""An If whose branches give equal shapes."""

import numpy as np
from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes, has_nested_bodies


@rewrite("Compute both branches and select with Where in {nodes}.", "If")
def select_instead_of_branching(splice: Splice, node: NodeProto) -> bool:
    graph, branches = splice.graph, [attributes(node)[name] for name in ("then_branch", "else_branch")]
    first, second = ([graph.facts[value.name].without_value() for value in body.output] for body in branches)
    if has_nested_bodies(node) or first != second or any(fact.guessed or not fact.elem_type for fact in first):
        return False
    condition = node.input[0]
    if graph.facts[condition].dims:
        scalar = splice.constant(np.zeros(0, np.int64), "scalar")
        condition = splice.add("Reshape", [condition, scalar], splice.name(f"{condition}_scalar"))
    for if_true, if_false, output in zip(*(splice.inline(body, []) for body in branches), node.output, strict=True):
        splice.add("Where", [condition, if_true, if_false], output)
    return True
