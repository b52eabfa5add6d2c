"""A Loop with a constant trip count that never ends early."""

import numpy as np
from onnx import GraphProto, NodeProto

from trtbisect.graph.protos import bodies, has_nested_bodies, is_op
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice

_MOST_NODES = 4096


@rewrite("Replaced {nodes} with one copy of the body for each iteration.", "Loop")
def unroll_loops(splice: Splice, node: NodeProto) -> None:
    if has_nested_bodies(node):
        raise Declined("its body holds more control flow.")
    (body,), trips = bodies(node), splice.value(node.input[0])
    if trips is None or not _runs_to_the_end(splice, node, body):
        raise Declined("the Loop has no constant number of iterations, so its body cannot be written out.")
    count = int(trips.item())
    if count <= 0:
        raise Declined("it never runs.")
    if (nodes := count * len(body.node)) > _MOST_NODES:
        raise Declined(f"an unrolled Loop would have {nodes:,} nodes, and the limit is {_MOST_NODES:,}.")
    states, going, scanned = list(node.input[2:]), splice.constant(np.array(True)), []
    for step in range(count):
        results = splice.inline(body, [splice.constant(np.array(step)), going, *states])[1:]
        states = results[: len(states)]
        scanned.append([splice.op("Unsqueeze", result, axes=[0]) for result in results[len(states) :]])
    stacked = [splice.op("Concat", *steps, axis=0) for steps in zip(*scanned, strict=True)]
    splice.give(node.output, [*states, *stacked])


def _runs_to_the_end(splice: Splice, loop: NodeProto, body: GraphProto) -> bool:
    def is_true(name: str) -> bool:
        return (values := splice.value(name)) is not None and bool(values.all())

    if not loop.input[1]:
        return True
    copies = {node.output[0]: node.input[0] for node in body.node if is_op(node, "Identity")}
    again = copies.get(body.output[0].name, body.output[0].name)
    return is_true(loop.input[1]) and (again == body.input[1].name or is_true(again))
