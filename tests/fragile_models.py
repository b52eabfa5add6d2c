"""Small models that build in fp16 and then give wrong results.

In each, fp32 for the nodes named `fragile_*` is enough to stay within 2%, and every MatMul can stay in fp16.
"""

import numpy as np
import onnx
import onnx.parser

CASES = {}


def case(make):
    CASES[make.__name__] = make
    return make


def between_layers(body, *, after="y = MatMul(fragile_out, w3)", width=32, **constants):
    """`body` reads `h`, the 64x32 result of two ordinary layers, and writes `fragile_out`."""
    random = np.random.default_rng(1)
    text = f"""g (float[64,32] x) => (float[64,{width}] y) {{ a = MatMul(x, w1) b = Tanh(a)
        h = MatMul(b, w2) {body} {after} }}"""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    weights = {name: random.normal(0, 32**-0.5, (32, 32)) for name in ("w1", "w2", "w3")}
    for name, value in (weights | constants).items():
        value = np.asarray(value)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(value.astype("f") if value.dtype.kind == "f" else value, name)
        )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def inputs(seed):
    return {"x": np.random.default_rng(seed).normal(size=(64, 32)).astype("f")}


@case
def squares_underflow():
    """Features near 1e-4 are normalized, and their squares are below the smallest fp16 number."""
    body = """fragile_small = Mul(h, scale) fragile_square = Mul(fragile_small, fragile_small)
        fragile_mean = ReduceMean<axes=[1]>(fragile_square) fragile_safe = Add(fragile_mean, epsilon)
        fragile_root = Sqrt(fragile_safe) fragile_out = Div(fragile_small, fragile_root)"""
    return between_layers(body, scale=1e-4, epsilon=1e-12)


@case
def variance_cancels():
    """The variance is the mean of the squares less the square of the mean. No value is above 512."""
    body = """fragile_shifted = Add(h, offset) fragile_mean = ReduceMean<axes=[1]>(fragile_shifted)
        fragile_square = Mul(fragile_shifted, fragile_shifted) fragile_moment = ReduceMean<axes=[1]>(fragile_square)
        fragile_mean_square = Mul(fragile_mean, fragile_mean)
        fragile_variance = Sub(fragile_moment, fragile_mean_square)
        fragile_root = Sqrt(fragile_variance) fragile_out = Div(h, fragile_root)"""
    return between_layers(body, offset=18.0)


@case
def late_positions():
    """Rotary angles at positions near 3,000, where fp16 has steps of 2. The positions follow from the data."""
    body = """s = Sigmoid(x) fragile_position = Add(s, start) fragile_angle = Mul(fragile_position, rates)
        fragile_sine = Sin(fragile_angle) fragile_out = Mul(h, fragile_sine)"""
    return between_layers(body, start=3000.0, rates=np.geomspace(1, 1e-3, 32))


@case
def scores_beside_boxes():
    """One output holds 32 columns near 640 and 32 scores below 1. Only the scores go wrong, by far less than 2% of
    640."""
    body = """fragile_large = Mul(h, gain) fragile_square = Mul(fragile_large, fragile_large)
        fragile_mean = ReduceMean<axes=[1]>(fragile_square) fragile_root = Sqrt(fragile_mean)
        fragile_out = Div(fragile_large, fragile_root)"""
    after = """logits = MatMul(fragile_out, w3) scores = Sigmoid(logits) unit = Sigmoid(h)
        boxes = Mul(unit, size) y = Concat<axis=1>(boxes, scores)"""
    return between_layers(body, after=after, width=64, gain=900.0, size=640.0)
