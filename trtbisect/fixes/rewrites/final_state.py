"""A forward recurrent layer's final hidden state is the last step of its output sequence."""

import numpy as np
from onnx import NodeProto

from trtbisect.fixes.rewrites.splice import Splice, rewrite
from trtbisect.graph.protos import attributes, copied


@rewrite("Take the final state from the output sequence of {nodes}.", "RNN", "GRU", "LSTM")
def take_state_from_sequence(splice: Splice, node: NodeProto) -> bool:
    settings = attributes(node)
    plain = settings.get("direction", b"forward") == b"forward" and not settings.get("layout")
    if not plain or any(node.input[4:5]) or not any(node.output[1:2]):
        return False
    layer = copied(node)
    layer.output[:2] = [node.output[0] or splice.name(f"{node.output[1]}_steps"), ""]
    if not layer.output[-1]:
        del layer.output[1:]
    splice.nodes.append(layer)
    splice.op("Gather", layer.output[0], np.array(-1), into=node.output[1])
    return True
