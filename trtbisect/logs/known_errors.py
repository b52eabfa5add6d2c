"""Failures that need more particular advice than their kind's. Phrases are in lower case, and the first row wins."""

from __future__ import annotations

from dataclasses import dataclass

from trtbisect.logs.circumstances import Advice, When, perhaps_given, without
from trtbisect.logs.model import AtFault, Kind, Stage


@dataclass(frozen=True)
class KnownError:
    phrases: tuple[str, ...]
    """A message has one of these."""
    kind: Kind
    at_fault: AtFault
    next_step: Advice
    beside: tuple[str, ...] = ()
    """And one of these, if there are any."""
    stage: Stage | None = None
    """Where it happens, if that is always the same."""
    reducible: bool = True
    """False if any model would fail alike, or none was read."""
    rewrite: str | None = None
    """The name of the rewrite that is made for it."""


REMOVED_API = KnownError(
    (
        *("has no attribute", "cannot import name", "has no member", "no member named", "is not a member of"),
        *("does not name a type", "no type named"),
    ),
    "environment",
    "machine",
    "The program was written for another TensorRT release than the one installed. Install the release that it asks "
    "for, or port it.",
    beside=("'tensorrt", "nvinfer1", "nvonnxparser", "builderflag"),
    stage="setup",
    reducible=False,
)
UNKNOWN_OPTION = KnownError(
    ("unknown option: -", "unknown tactic source", "unknown preview feature", "unknown memory pool"),
    "environment",
    "flags",
    "This release of trtexec has no such option. Remove it, or find its spelling in trtexec --help.",
    stage="setup",
    reducible=False,
)

PLUGIN_FAILED = KnownError(
    ("pluginv2dynamicextrunner", "pluginv2runner", "pluginv3runner"),
    "assertion",
    "unknown",
    "A plugin returned an error when TensorRT ran it. Look for its own message above, and check that it was built for "
    "this release and GPU and takes these shapes and types. Report it to whoever wrote the plugin.",
    beside=("status == kstatus_success", "status == 0"),
)

_BEFORE_THE_BUILD = (
    REMOVED_API,
    UNKNOWN_OPTION,
    PLUGIN_FAILED,
    KnownError(
        ("model missing or format not recognized",),
        "environment",
        "flags",
        "trtexec was given no model. Name the file with --onnx=FILE, or an engine with --loadEngine=FILE.",
        stage="setup",
        reducible=False,
    ),
    KnownError(
        ("unknown embedded device detected",),
        "environment",
        "machine",
        "This TensorRT does not know this Jetson module, so no model builds. Install a newer JetPack, or NVIDIA's "
        "patch for the module.",
        beside=("assertion",),
        reducible=False,
    ),
    KnownError(
        ("smverhex2dig", "major >= 0 && major < 10", "unsupported sm: ", "unsupported sm version"),
        "environment",
        "machine",
        "This TensorRT release does not support the GPU, so no model builds. Install a release that lists its compute "
        "capability. This is no bug to reduce or report.",
        reducible=False,
    ),
    KnownError(
        ("unsupported model ir version", "is under development and support for this is limited"),
        "environment",
        "machine",
        "onnxruntime is older than the onnx that wrote the model. Upgrade onnxruntime, or save the model with a lower "
        "ir_version and opset.",
        stage="setup",
        reducible=False,
    ),
    KnownError(
        ("createcaskkernellibrary", "validatecaskklibsize"),
        "environment",
        "machine",
        "The builder's resource library does not fit libnvinfer. Remove the files of other TensorRT releases from the "
        "library path, or install this one again.",
        stage="setup",
        reducible=False,
    ),
    KnownError(
        ("getflag(builderflag::k", "strongly typed", "stronglytyped"),
        "unsupported",
        "flags",
        "The network is strongly typed, as every network is on TensorRT 11 and TensorRT-RTX, so it takes no precision "
        "setting. Remove the FP16, BF16 or INT8 builder flag and any layer precisions, and put the types in the "
        "model: convert it to fp16, or quantize it with Q/DQ nodes.",
        beside=(
            *("::kfp16)", "::kbf16)", "::kint8)", "::kfp8)", "::kint4)", "::kfp4)", "precision_constraints)"),
            *("isstronglytyped", "setprecision", "setoutputtype", "settype", "not allowed", "cannot be both set"),
        ),
        reducible=False,
    ),
    KnownError(
        ("kdirect_io specified", "gpu fallback is not", "falling back to gpu is not", "allowgpufallback"),
        "unsupported",
        "flags",
        (
            "A layer, or the conversion of an input or output, cannot run where the flags demand.",
            without("--allowGPUFallback", "On DLA, add --allowGPUFallback."),
            without("--inputIOFormats", "DLA's own formats in --inputIOFormats and --outputIOFormats may also help."),
            perhaps_given("--directIO", "Drop --directIO."),
        ),
    ),
    KnownError(
        ("no optimization profile has been defined", "is missing dimensions in profile", "missing optimization prof"),
        "shape",
        "flags",
        "A dynamic input has no shape range. Give every one --minShapes, --optShapes and --maxShapes, or add an "
        "optimization profile in the program.",
        reducible=False,
    ),
    KnownError(
        ("cannot find input tensor", "does not take explicit shapes", "for static tensor", "has static dimensions"),
        "shape",
        "flags",
        "The shape flags do not fit the model's inputs. Name only its dynamic inputs, exactly as the model spells "
        "them, and keep their fixed dimensions. To vary one of those, export the model with it dynamic.",
        reducible=False,
    ),
    KnownError(
        ("calibration failure occurred with no scaling", "no calibrator or dynamic range"),
        "unsupported",
        "flags",
        (
            "An int8 build found no scales.",
            without("--calib", "Give it a calibrator, or a cache with --calib."),
            "A cache must be made for this very model. Or quantize the model with Q/DQ nodes, or drop --int8.",
        ),
        reducible=False,
    ),
    KnownError(
        ("only supports networks with an explicit batch", "hasimplicitbatchdimension() &&"),
        "unsupported",
        "flags",
        "An ONNX model needs a network with an explicit batch. Create it with the flag EXPLICIT_BATCH.",
        reducible=False,
    ),
    KnownError(
        ("network must have at least one output",),
        "unknown",
        "unknown",
        "The network has no output. Most often the parser failed and the program went on: check what parse() returns, "
        "and print the parser's errors. A network that is made by hand needs mark_output.",
        stage="parse",
    ),
    KnownError(
        ("could not open file", "failed to open file", "input file cannot be found", "error opening engine file"),
        "unknown",
        "unknown",
        "A file could not be read. Check its path from where the program runs. A model's external weights must lie "
        "beside it, and the parser must know the folder: use parse_from_file, or give parse() the path.",
        reducible=False,
    ),
    KnownError(
        ("protobuf parsing failed", "error parsing text-format", "error parsing message"),
        "unknown",
        "model",
        "The file is not an ONNX model. It may be cut short, a Git LFS pointer or another format: fetch or export it "
        "again.",
        stage="parse",
        reducible=False,
    ),
)

GROWING_STATE = (
    "The state of a Loop changes its shape, which TensorRT does not allow. No shape flag cures it. Export the model "
    "with a buffer of the largest length, and write each step into that."
)
_IN_THE_MODEL = (
    KnownError(
        ("recurrencelayer", "[recurrence]"),
        "unsupported",
        "unsupported",
        GROWING_STATE,
        beside=(
            "different dimensions",
            "dimensions differ",
            "same dimensions",
            "same shape",
            "mismatched dim",
            "must be equal",
        ),
    ),
    KnownError(
        ("max_kernel_dims_product",),
        "limit",
        "unsupported",
        "The window of a pool is over a fixed limit. Use ReduceMean or ReduceMax, or two smaller pools.",
        rewrite="reduce_instead_of_pooling",
    ),
    KnownError(
        ("dimensions are required for", "dimensions required for"),
        "shape",
        "unknown",
        "The node's input has the wrong rank, which no shape flag changes. Check that the model runs in onnxruntime, "
        "and correct the export.",
    ),
    KnownError(
        ("attribute not found: ",),
        "crash",
        "unsupported",
        "This parser is older than the model's opset, in which that attribute became an input. Export at an older "
        "opset (12 or lower, for `axes` and `split`), or upgrade TensorRT.",
        stage="parse",
    ),
    KnownError(
        ("conditionaloutputlayer",),
        "shape",
        "unsupported",
        "The branches of an If give different ranks or shapes, which ONNX allows and TensorRT does not. No shape flag "
        "cures it. Such an If mostly comes from squeeze(dim) on a dynamic size: export with indexing or reshape "
        "instead, or fold the If away (polygraphy surgeon sanitize --fold-constants).",
        beside=("same shape", "equal ranks", "same number of dimensions", "same rank"),
        rewrite="keep_one_branch",
    ),
    KnownError(
        ("cannot be used to compute a shape tensor",),
        "unsupported",
        "unsupported",
        "This layer may not feed a shape. Fold it to a constant (polygraphy surgeon sanitize --fold-constants), or "
        "export without it: a OneHot comes from torch.repeat_interleave, which tile or expand can replace.",
        rewrite="fold_constants",
    ),
    KnownError(
        ("only activation types allowed", "has type int32 but must have type"),
        "unsupported",
        "unsupported",
        "TensorRT does not dequantize int32, in which onnxruntime's quantizer stores a bias. Quantize again and leave "
        "the biases in float (QuantizeBias: False).",
        beside=("dequant",),
        rewrite="lower_quantization",
    ),
    KnownError(
        ("shiftisallzeros", "only supports symmetric", "non-zero zero point"),
        "unsupported",
        "unsupported",
        "TensorRT takes only symmetric quantization. Quantize again to int8 with zero points of 0.",
        rewrite="lower_quantization",
    ),
    KnownError(
        ("uint8",),
        "unsupported",
        "unsupported",
        "TensorRT takes uint8 only as an input or output next to a Cast, and not at all before 8.5. Export the model "
        "with float or int32 in its place.",
        beside=("unsupported onnx data type", "legaluint8", "has type uint8", "not support uint8"),
        rewrite="widen_narrow_integers",
    ),
    KnownError(
        ("same input types", "of same type", "incompatible types", "must have the same type", "must have same type"),
        "unsupported",
        "unknown",
        "The layer's inputs differ in type. Add a Cast in the model so that they agree: a strongly typed network, "
        "which TensorRT 11 and TensorRT-RTX always build, converts nothing by itself.",
        rewrite="agree_types",
    ),
    KnownError(
        ("must be an initializer", "is not an initializer", "must be initializers", ".is_weights()"),
        "unsupported",
        "unsupported",
        "This release needs that operand to be a constant. Fold the model's constants (polygraphy surgeon sanitize "
        "--fold-constants), export it with a fixed value, or try a newer release.",
        rewrite="fold_constants",
    ),
    KnownError(
        ("has no runners that implement",),
        "unsupported",
        "unsupported",
        "This release lacks the operator. Replace it or move it out of the model, or use another release: classic "
        "TensorRT has operators that TensorRT-RTX has not.",
    ),
    KnownError(
        ("reshape would change volume", "reshape changes volume", "wildcard has no integer solution"),
        "shape",
        "unknown",
        "A Reshape does not fit these shapes. Check --minShapes, --optShapes and --maxShapes against the model's "
        "inputs. If they are right, the export fixed a size, often the batch: export with that dimension dynamic.",
        rewrite="free_fixed_sizes",
    ),
    KnownError(
        ("weights has count",),
        "shape",
        "model",
        "The layer has more or fewer weights than its sizes and its input's channels need. Check that the weights "
        "are from this very network, and that the layer before it has the right number of outputs.",
    ),
    KnownError(
        ("invalid topk k",),
        "limit",
        "unsupported",
        "TensorRT's TopK gives at most 3,840 values. Ask for fewer, or rank the values outside of the engine.",
    ),
    KnownError(
        ("copy operation",),
        "limit",
        "unsupported",
        "A Concat has more inputs than TensorRT allows, which no workspace size changes. Split the operation into "
        "several smaller ones.",
        rewrite="split_wide_nodes",
    ),
    KnownError(
        ("dilated deconv",),
        "compiler",
        "unsupported",
        "This release cannot compile a ConvTranspose with these strides and dilations. A kernel with zeros in the "
        "place of the dilation does the same. Or try another release.",
        beside=("not supported",),
        rewrite="spread_dilated_kernels",
    ),
    KnownError(
        ("runner execute failure",),
        "no-kernel",
        "unknown",
        "The layer has kernels, but none would run, which points at the machine. With several GPUs, show the process "
        "only one (CUDA_VISIBLE_DEVICES). Then run `trtbisect doctor`, or try another release.",
        beside=("skipping tactic",),
    ),
    KnownError(
        ("getter(i) != 0",),
        "assertion",
        "unknown",
        (
            "An int8 scale is 0, as when a tensor was all zeros during calibration. Delete the calibration cache and "
            "calibrate again on real data.",
            When(lambda run: not run.is_ours, "To find the layer, reduce the model with that cache."),
        ),
    ),
)

_AFTER_THE_BUILD = (
    KnownError(
        ("nan detected", "inf detected"),
        "mismatch",
        "unknown",
        (
            "The engine gives NaN or Inf.",
            When(
                lambda run: run.points_to_fix and not run.is_fp32,
                "That mostly comes from an overflow in fp16. Run `trtbisect fix MODEL.onnx --fp16 --load-inputs FILE`, "
                "which keeps the nodes that overflow in fp32.",
            ),
        ),
        stage="accuracy",
    ),
    KnownError(
        ("setinputshape", "setbindingdimensions", "validateinputbindings"),
        "shape",
        "flags",
        "The engine built, but the program gave it a shape that it was not built for. Keep each input within the "
        "optimization profile, or build again with --minShapes and --maxShapes that cover it. A dimension that the "
        "model fixes needs a new export.",
        beside=("dimension", "dims", "profile"),
        stage="run",
    ),
    KnownError(
        ("allinputdimensionsspecified", "allinputshapesspecified", "inputdimensionspecified", "not all shapes are spe"),
        "shape",
        "unknown",
        "The engine built, but the program ran it before it set every dynamic input's shape. Call setInputShape "
        "(set_input_shape) for each, and check that it returns true.",
        stage="run",
    ),
    KnownError(
        ("address is not set", "address or allocator is set", "profileobliviousbindings", "bindings[x]", "nullptrok"),
        "unknown",
        "unknown",
        "The engine built, but the program ran it without a buffer for every tensor. Call setTensorAddress "
        "(set_tensor_address) for each input and output.",
        stage="run",
    ),
    KnownError(
        (
            "invalid resource handle",
            "invalid device context",
            "context is destroyed",
            "resource_handle",
            "cuda error 400",
        ),
        "cuda-fault",
        "unknown",
        "The program used TensorRT under another CUDA context than the one that it was created in, as with PyCUDA "
        "beside PyTorch, a second thread or a second GPU. Make that context current around each call, and free "
        "TensorRT's objects before it.",
        reducible=False,
    ),
    KnownError(
        ("magictag", "magic_tag", "magic tag does not match"),
        "environment",
        "machine",
        "The file is not an engine of this TensorRT release. Build it again where it is to run. An engine from "
        "Ultralytics starts with metadata, which only its own loader skips.",
        stage="load",
    ),
)

_OF_OTHER_PROGRAMS = (
    KnownError(
        ("could not select device driver", "unknown or invalid runtime name: nvidia", "unresolvable cdi devices"),
        "environment",
        "machine",
        "Docker cannot reach the GPU. Install the NVIDIA Container Toolkit on the host, and restart Docker.",
        stage="setup",
    ),
    KnownError(
        ("nvidia-container-cli: ",),
        "environment",
        "machine",
        "The container did not start, because the host's GPU driver is missing, too old, or hidden from this Docker. "
        "Check that nvidia-smi works on the host. Docker Desktop and the snap of Docker may not see the driver.",
        stage="setup",
    ),
    KnownError(
        (
            *("tensorflow op [", "unsupported ops: counter", "exporting the operator", "onnx export failed"),
            *("torch.onnx.errors.", "torch.onnx._internal.", "no onnx function found", "not supported yet, including"),
        ),
        "unsupported",
        "model",
        "The export to ONNX failed, before TensorRT saw anything. Try a newer exporter or a higher opset, or write "
        "that part of the model with other operators.",
        stage="setup",
        reducible=False,
    ),
    KnownError(
        ("has no shape specified",),
        "shape",
        "model",
        "onnxruntime needs the shape of each tensor that it hands to TensorRT. Run its symbolic shape inference on "
        "the model: python -m onnxruntime.tools.symbolic_shape_infer --input MODEL.onnx --output OUT.onnx --auto_merge",
        stage="parse",
        reducible=False,
    ),
    KnownError(
        ("dlsym failed", "could not open custom lib", "nvdsinfer_custom_lib_failed"),
        "environment",
        "machine",
        "The engine is not at fault: DeepStream's custom library is missing or lacks the function. Check "
        "custom-lib-path and parse-bbox-func-name in the config, and compile the library for this DeepStream.",
        stage="load",
    ),
    KnownError(
        ("model configuration", "configuration specifies", "configuration specified", "unexpected configuration"),
        "shape",
        "flags",
        "The engine built, but Triton's config.pbtxt does not describe it. Make the names, types, dims and "
        "max_batch_size agree with the engine, or leave them out for Triton to fill in.",
        beside=("expect", "engine", "allowed"),
        stage="load",
    ),
    KnownError(
        ("unsupported operator", "unsupported operation", "no converter", "converter for", "cannot be compiled by"),
        "unsupported",
        "unsupported",
        "Torch-TensorRT has no converter for this operator.",
        beside=("aten::", "aten.", "prim::", "torch.ops", "by torch", "by trtorch"),
        stage="parse",
    ),
)

KNOWN_ERRORS = (*_BEFORE_THE_BUILD, *_AFTER_THE_BUILD, *_IN_THE_MODEL, *_OF_OTHER_PROGRAMS)


def recognize(message: str) -> KnownError | None:
    lowered = message.lower()
    for row in KNOWN_ERRORS:
        for phrase in row.phrases:
            if phrase in lowered and (not row.beside or any(other in lowered for other in row.beside)):
                return row
    return None
