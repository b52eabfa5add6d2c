"""The README's example. `python -m models.example` writes it again."""

from pathlib import Path

import onnx

from models.haystack import haystack

PATH = Path(__file__).with_suffix(".onnx")


def example() -> onnx.ModelProto:
    """A narrow transformer with a Scan, which TensorRT-RTX 1.7 builds in fp32 but not in fp16."""
    return haystack(["running_sum_scan"], blocks=10, width=8)


if __name__ == "__main__":
    onnx.save(example(), PATH)
