"""Seeded random models: branches, dynamic shapes, shape arithmetic and nested control flow."""

import itertools
import random

import onnx
from onnx import helper

from models.parts import const, model, value, weights

SHAPE = ["n", 4]
FLAGS = ["--minShapes=x:1x4", "--optShapes=x:2x4", "--maxShapes=x:6x4"]


def random_model(seed, size):
    rng, serial = random.Random(seed), itertools.count()

    def grow(available, count, depth):
        nodes, available = [], list(available)

        def add(op, *inputs, outputs=1, **attributes):
            name = f"n{next(serial)}"
            results = [f"{name}_{index}" for index in range(outputs)]
            nodes.append(helper.make_node(op, inputs, results, name, **attributes))
            return results[0] if outputs == 1 else results

        def body(extra_inputs, going=()):
            inner, result = grow([*available, *(v.name for v in extra_inputs[2:])], rng.randint(1, 3), depth + 1)
            return helper.make_graph(inner, f"g{next(serial)}", extra_inputs, [*going, value(result, "FLOAT", SHAPE)])

        for _ in range(count):
            a, b, roll = rng.choice(available[-3:]), rng.choice(available), rng.random()
            if roll < 0.35:
                result = add(rng.choice(["Relu", "Neg", "Tanh", "Abs"]), a)
            elif roll < 0.6:
                result = add(rng.choice(["Add", "Mul", "Max"]), a, b)
            elif roll < 0.68:
                result = add("MatMul", a, "w")
            elif roll < 0.74:
                result = add("Clip", a, "", "six")
            elif roll < 0.8:
                result = add("Concat", *reversed(add("Split", a, outputs=2, axis=1, num_outputs=2)), axis=1)
            elif roll < 0.88 or depth > 1:
                target = add("Concat", add("Gather", add("Shape", b), "first"), "rest", axis=0)
                result = add("Reshape", add("Transpose", a), target)
            elif roll < 0.94:
                result = add("If", "flag", then_branch=body([]), else_branch=body([]))
            else:
                step, go, state = (f"{name}{next(serial)}" for name in ("step", "go", "state"))
                inputs = [value(step, "INT64", []), value(go, "BOOL", []), value(state, "FLOAT", SHAPE)]
                result = add("Loop", "trips", "", a, body=body(inputs, [inputs[1]]))
            available.append(result)
        return nodes, available[-1]

    nodes, result = grow(["x"], size, 0)
    constants = [
        weights("w", [4, 4]),
        const("six", 6, "FLOAT"),
        const("first", [0]),
        const("rest", [4]),
        const("trips", 2),
    ]
    proto = model(
        nodes, [value("x", "FLOAT", SHAPE), value("flag", "BOOL", [])], [value(result, "FLOAT", SHAPE)], constants
    )
    onnx.checker.check_model(proto, full_check=True)
    return proto
