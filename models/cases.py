"""How each kernel fails."""

from dataclasses import dataclass

CLASSIC = "8.5"


@dataclass(frozen=True)
class Case:
    cause: str
    """A regular expression over the log, or SIGSEGV or TIMEOUT."""
    nodes: int
    """How many nodes the kernel has, bodies included. The true minimum can be lower."""
    flags: tuple[str, ...] = ()
    release: str = "1.7"
    """The TensorRT-RTX release that it fails on, or CLASSIC, which needs a GPU."""
    alone: bool = False
    """It fails only as it is, not planted in another model."""


CASES = {
    "reshape_into_loop": Case("SIGSEGV", nodes=4, alone=True),
    "gru_final_state": Case("TIMEOUT", nodes=1, flags=("--timeout=15",)),
    "if_beside_dynamic_concat": Case(r"ssa\.cpp", nodes=5),
    "shape_math_fp16": Case(r"shape inference of\s+mul_output = mul", nodes=5),
    "int8_qdq_conv": Case("dtype == myelinTypeFloat", nodes=5, release="1.6"),
    "growing_slice_in_loop": Case("makeScopeNodesContiguous", nodes=7),
    "dilated_deconv_in_if": Case("Dilated Deconv", nodes=3),
    "attention_workspace": Case("OutOfMemory", nodes=3, flags=("--memPoolSize=workspace:16",)),
    "fp32_matmul_on_turing": Case("FP32 GEMM is not supported", nodes=1, flags=("--computeCapabilities=75",)),
    "loop_with_refit": Case("not refittable", nodes=3, flags=("--refit",)),
    "dilated_deconv": Case("Dilated Deconv", nodes=1),
    "fp32_attention_op": Case("is_decomposable", nodes=1),
    "topk_over_limit": Case("K exceeds the maximum", nodes=1),
    "int8_add": Case("cannot be quantized", nodes=1, release="1.4"),
    "nonzero": Case("NonZero", nodes=1),
    "scatter_nd_add": Case("ScatterND", nodes=1),
    "masked_attention": Case(
        "Could not find any implementation for node .ForeignNode",
        nodes=6,
        flags=("--fp16", "--memPoolSize=workspace:1", "--tacticSources=-CUDNN"),
        release="8.5",
    ),
    "or_with_constant": Case("SIGSEGV", nodes=2, flags=("--fp16", "--tacticSources=-CUDNN"), release="8.5"),
    "topk_workspace": Case(
        "due to insufficient workspace",
        nodes=1,
        flags=("--fp16", "--memPoolSize=workspace:0.0625", "--tacticSources=-CUDNN"),
        release="8.5",
        alone=True,
    ),
}
