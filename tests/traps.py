"""Small models on which a plausible answer is wrong. Each gives the model and its flags for TensorRT-RTX 1.7."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from models.parts import const, node, value


def model(nodes, inputs, outputs, constants=(), domain=None, functions=()):
    opsets = [helper.make_opsetid("", 21), *([helper.make_opsetid(domain, 1)] if domain else [])]
    graph = helper.make_graph(nodes, "main", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def weight(name, *shape):
    return numpy_helper.from_array(np.random.default_rng(1).uniform(-1, 1, shape).astype("f"), name)


def profile(*shapes):
    return [f"--{bound}Shapes=x:{shape}" for bound, shape in zip(("min", "opt", "max"), shapes, strict=True)]


def branch(step):
    return helper.make_graph([step], step.name, [], [value(step.output[0], "FLOAT", [4])])


def deconv(inputs, output):
    return node("ConvTranspose", inputs, output, strides=[2, 2], dilations=[2, 2])


def if_on_a_multiple(step=8):
    """The condition is true at the profile's three points and false between them. It is no constant."""
    nodes = [
        node("Concat", "x x", "twice", axis=0),
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "n"),
        node("Mod", "n step", "rest"),
        node("Equal", "rest zero", "even"),
        node("If", "even", "y", then_branch=branch(node("Relu", "z", "a")), else_branch=branch(node("Neg", "z", "b"))),
    ]
    inputs = [value("x", "FLOAT", ["n", 4]), value("z", "FLOAT", [4])]
    outputs = [value("twice", "FLOAT", [None, 4]), value("y", "FLOAT", [4])]
    constants = [const("zero", 0), const("step", step)]
    return model(nodes, inputs, outputs, constants), profile(f"{step}x4", f"{4 * step}x4", f"{8 * step}x4")


def pad_to_a_multiple(step=8):
    """The padding is 0 at the profile's three points only."""
    nodes = [
        node("Shape", "x", "n", end=1),
        node("Cast", "n", "length", to=TensorProto.FLOAT16),
        node("Div", "length step", "blocks"),
        node("Ceil", "blocks", "whole"),
        node("Mul", "whole step", "rounded"),
        node("Sub", "rounded length", "lack"),
        node("Cast", "lack", "extra", to=TensorProto.INT64),
        node("Concat", "before extra after", "pads", axis=0),
        node("Pad", "x pads", "y"),
    ]
    constants = [const("before", [0, 0]), const("after", [0]), const("step", [step], "FLOAT16")]
    proto = model(nodes, [value("x", "FLOAT", ["n", 4])], [value("y", "FLOAT", [None, 4])], constants)
    return proto, profile(f"{step}x4", f"{4 * step}x4", f"{8 * step}x4")


def loop_width_over_height():
    """Height and width have one range but are two sizes, so the trip count is not 1."""
    carried = [value("i", "INT64", []), value("go", "BOOL", []), value("state", "FLOAT", [4])]
    steps = [node("Identity", "go", "again"), node("Add", "state z", "next")]
    body = helper.make_graph(steps, "body", carried, [value("again", "BOOL", []), value("next", "FLOAT", [4])])
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape zero", "height"),
        node("Gather", "shape one", "width"),
        node("Div", "width height", "trips"),
        node("Loop", "trips always z", "y", body=body),
        node("Relu", "x", "image"),
    ]
    inputs = [value("x", "FLOAT", ["h", "w"]), value("z", "FLOAT", [4])]
    outputs = [value("y", "FLOAT", [4]), value("image", "FLOAT", ["h", "w"])]
    constants = [const("zero", 0), const("one", 1), const("always", True, "BOOL")]
    return model(nodes, inputs, outputs, constants), profile("16x16", "32x32", "64x64")


def guarded_gather(rows=5):
    """The If keeps an index in range, so its branches cannot both be computed as they are."""
    look_up, negate = branch(node("Gather", "table index", "row")), branch(node("Neg", "z", "other"))
    nodes = [
        node("Concat", "x x", "twice", axis=0),
        node("Less", "index rows", "fits"),
        node("If", "fits", "y", then_branch=look_up, else_branch=negate),
    ]
    inputs = [value("x", "FLOAT", ["n", 4]), value("index", "INT64", []), value("z", "FLOAT", [4])]
    outputs = [value("twice", "FLOAT", [None, 4]), value("y", "FLOAT", [4])]
    return model(nodes, inputs, outputs, [const("rows", rows), weight("table", rows, 4)]), profile("1x4", "2x4", "4x4")


def constant_beyond_fp16():
    """Converting all of it to fp16 makes it build, and turns 1e6 into 65504."""
    nodes = [node("MatMul", "x w", "product"), node("Mul", "product scale", "y")]
    constants = [weight("w", 64, 64), const("scale", 1e6, "FLOAT")]
    proto = model(nodes, [value("x", "FLOAT", [16, 64])], [value("y", "FLOAT", [16, 64])], constants)
    return proto, ["--computeCapabilities=75"]


def baked_batch(width=16):
    """The export fixed the batch at 1. Like the model, its repro has to build at batch 1."""
    nodes = [node("Tanh", "x", "a"), node("Reshape", "a shape", "b"), node("Neg", "b", "y")]
    inputs, outputs = [value("x", "FLOAT", ["n", width])], [value("y", "FLOAT", [None, 4, width // 4])]
    proto = model(nodes, inputs, outputs, [const("shape", [1, 4, width // 4])])
    return proto, profile(f"1x{width}", f"4x{width}", f"4x{width}")


def reshape_that_cannot_divide():
    """It passes ONNX's full check, so its repro has to."""
    nodes = [node("Tanh", "x", "a"), node("Reshape", "a shape", "b"), node("Neg", "b", "y")]
    proto = model(
        nodes, [value("x", "FLOAT", ["n", 3, 4])], [value("y", "FLOAT", [None, 5])], [const("shape", [-1, 5])]
    )
    return proto, profile("1x3x4", "2x3x4", "4x3x4")


def no_shapes_given():
    """It fails only at the default size of 1. The user needs shape flags, not a bug report."""
    inputs, outputs = [value("x", "FLOAT", [1, 4, "h", "w"])], [value("y", "FLOAT", [None] * 4)]
    return model([node("Conv", "x kernel", "y")], inputs, outputs, [weight("kernel", 4, 4, 5, 5)]), []


def mixed_integer_types():
    """Invalid ONNX: the model is at fault, and one constant's type mends it."""
    nodes = [node("Shape", "x", "n", end=1), node("Concat", "n rest", "shape", axis=0), node("Reshape", "x shape", "y")]
    inputs, outputs = [value("x", "FLOAT", ["n", 8])], [value("y", "FLOAT", ["n", 2, 4])]
    return model(nodes, inputs, outputs, [const("rest", [2, 4], "INT32")]), profile("1x8", "2x8", "4x8")


def two_deconvs():
    """One message, two culprits with different kernels. Both have to be named, and rewritten."""
    nodes = [
        deconv("x wide", "first"),
        node("Tanh", "first", "a"),
        deconv("a narrow", "second"),
        node("Neg", "second", "y"),
    ]
    constants = [weight("wide", 4, 4, 3, 3), weight("narrow", 4, 4, 2, 2)]
    return model(nodes, [value("x", "FLOAT", [1, 4, 8, 8])], [value("y", "FLOAT", [None] * 4)], constants), []


def deconv_in_a_function():
    """The culprit is named as the model names it, and rewritten where it is."""
    steps = [node("Relu", "a", "t"), deconv("t k", "b")]
    function = helper.make_function("local", "Up", ["a", "k"], ["b"], steps, [helper.make_opsetid("", 21)])
    inputs, outputs = [value("x", "FLOAT", [1, 4, 8, 8])], [value("y", "FLOAT", [None] * 4)]
    return model(
        [node("Up", "x w", "y", domain="local")], inputs, outputs, [weight("w", 4, 4, 3, 3)], "local", [function]
    ), []


def private_operator(domain="com.microsoft"):
    """A private operator in a public domain. An anonymous bundle must not hold its name or its attribute's."""
    nodes = [node("AcmeFusion", "x", "y", domain=domain, acme_gain=0.3)]
    return model(nodes, [value("x", "FLOAT", [2, 4])], [value("y", "FLOAT", [2, 4])], domain=domain), ["--anonymize"]
