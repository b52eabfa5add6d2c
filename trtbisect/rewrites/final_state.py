"""A recurrent layer's final hidden state is the last step that each direction wrote of its output sequence."""

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes, copied
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import sliced
from trtbisect.rewrites.tools.splice import Declined, Splice, Unneeded


@rewrite("Took the final state of {nodes} from the output sequence.", "RNN", "GRU", "LSTM")
def take_state_from_sequence(splice: Splice, node: NodeProto) -> None:
    settings = attributes(node)
    if not any(node.output[1:2]):
        raise Unneeded("it gives no final state.")
    if settings.get("layout") or any(node.input[4:5]):
        raise Declined("it has layout=1 or sequence lengths.")
    layer = copied(node)
    layer.output[:2] = [node.output[0] or splice.name(f"{node.output[1]}_steps"), ""]
    if not layer.output[-1]:
        del layer.output[1:]
    splice.nodes.append(layer)
    direction = settings.get("direction", b"forward")
    # TensorRT leaves a negative index on a dynamic axis undefined.
    end = (Formula.size(splice, node.input[0], 0) - 1).operand
    end = splice.op("Squeeze", end, axes=[0]) if isinstance(end, str) else end.reshape(())
    if direction != b"bidirectional":
        splice.op("Gather", layer.output[0], end if direction == b"forward" else np.array(0), into=node.output[1])
        return
    last, first = (splice.op("Gather", layer.output[0], step) for step in (end, np.array(0)))
    splice.op("Concat", sliced(splice, last, 0, 0, 1), sliced(splice, first, 0, 1, 2), axis=0, into=node.output[1])
