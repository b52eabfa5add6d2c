"""onnxruntime's DynamicQuantizeLSTM, which quantizes its input and its state anew at each step."""

from onnx import NodeProto, helper

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.carriers import real
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.splice import Declined, Splice
from trtbisect.rewrites.tools.tensor_types import MICROSOFT


@rewrite("Replaced {nodes} with an LSTM that is not quantized.", f"{MICROSOFT}.DynamicQuantizeLSTM", exact=False)
def dequantize_lstm(splice: Splice, node: NodeProto) -> None:
    inputs = list(node.input[:8])
    for slot, parameters in ((1, node.input[8:10]), (2, node.input[10:12])):
        weights, scale, zero = map(splice.value, (inputs[slot], *parameters))
        if weights is None or scale is None or zero is None:
            raise Declined("its weights are not constant.")
        scale, zero = (real(values).reshape(len(weights), 1, -1) for values in (scale, zero))
        inputs[slot] = splice.constant(((real(weights) - zero) * scale).transpose(0, 2, 1))
    while not inputs[-1]:
        inputs.pop()
    splice.nodes.append(helper.make_node("LSTM", inputs, node.output, node.name, **attributes(node)))
