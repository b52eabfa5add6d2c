"""A deformable convolution in 2D samples the image at each tap's place, and then has a kernel of one pixel."""

import numpy as np
from onnx import NodeProto

from trtbisect.graph.protos import attributes
from trtbisect.rewrites.tools.formula import Formula
from trtbisect.rewrites.tools.rewrite import rewrite
from trtbisect.rewrites.tools.shaping import ints, joined, operand, sizes_of
from trtbisect.rewrites.tools.splice import Declined, Splice


@rewrite("Replaced {nodes} with GridSample and Conv.", "DeformConv", fp32=True)
def sample_instead_of_deforming(splice: Splice, node: NodeProto) -> None:
    settings, op, (image, kernel, offsets) = attributes(node), splice.op, node.input[:3]
    dims = [size for size in splice.dims(kernel) or () if isinstance(size, int)]
    if len(dims) != 4 or len(splice.dims(kernel) or ()) != 4:
        raise Declined("only a 2D kernel of a fixed size is rewritten.")
    taps, groups = dims[2] * dims[3], settings.get("group", 1)
    channels, plane = dims[1] * groups, sizes_of(splice, offsets, [2, 3])
    shifts = op("Reshape", Formula.of(splice, offsets).to(np.float32).operand, joined(splice, ints(-1, taps, 2), plane))
    coordinates = []
    for axis, tap in enumerate(np.indices(dims[2:], np.int64).reshape(2, taps, 1, 1)):
        stride, dilation = (settings.get(name, [1, 1])[axis] for name in ("strides", "dilations"))
        starts = Formula.size(splice, offsets, axis + 2).counting(axis, 2) * stride - settings.get("pads", [0, 0])[axis]
        places = (starts + starts.holding(tap * dilation)).to(np.float32)
        places += places.holding(op("Gather", shifts, np.array(axis, np.int64), axis=2))
        scaled = (places * 2 + 1) / Formula.size(splice, image, axis + 2).to(np.float32) - 1
        coordinates.append(op("Reshape", scaled.operand, ints(0, taps, -1, 1)))
    grouped = joined(splice, ints(-1, channels // settings.get("offset_group", 1)), sizes_of(splice, image, [2, 3]))
    source = op("Reshape", Formula.of(splice, image).to(np.float32).operand, grouped)
    sampled = op("GridSample", source, op("Concat", *coordinates[::-1], axis=3))
    samples = Formula(splice, sampled, np.dtype(np.float32)).to(splice.dtype(image))
    with splice.in_fp32(False):
        if mask := operand(node, 4):
            shape = joined(splice, sizes_of(splice, sampled, [0]), ints(1, taps, -1))
            samples *= samples.holding(op("Reshape", mask, shape))
        columns = op("Reshape", samples.operand, joined(splice, ints(-1, channels * taps), plane))
        flat, bias = op("Reshape", kernel, ints(dims[0], -1, 1, 1)), filter(None, node.input[3:4])
        op("Conv", columns, flat, *bias, group=groups, kernel_shape=[1, 1], into=node.output[0])
