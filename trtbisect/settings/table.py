"""The table of flags. Parsing, printing, the matrix, anonymizing, --help and the docs all read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from trtbisect.settings import values
from trtbisect.settings.flag import Flag, ShapeRange, Varied, row
from trtbisect.settings.values import SWITCH, choice, number

Switches = tuple[tuple[str, bool], ...]
"""Changes to a default set: a name, and whether it is on."""
_STRONG_TYPING = (11, 0)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """Everything that affects a build. A field at its default means "what trtexec would do"."""

    fp16: bool = row("--fp16", SWITCH, "Allow fp16 kernels; on a strongly typed release, convert the model.",
        until=_STRONG_TYPING, sets="BuilderFlag.FP16", polygraphy="--fp16")
    bf16: bool = row("--bf16", SWITCH, "The same for bf16.",
        since=(10, 0), until=_STRONG_TYPING, sets="BuilderFlag.BF16", polygraphy="--bf16")
    int8: bool = row("--int8", SWITCH, "Allow int8 kernels, with placeholder ranges unless there is Q/DQ or --calib.",
        until=_STRONG_TYPING, sets="BuilderFlag.INT8", polygraphy="--int8")
    best: bool = row("--best", SWITCH, "Every precision that the release and the GPU have.", until=_STRONG_TYPING)
    no_tf32: bool = row("--noTF32", SWITCH, "Turn TF32 off.", polygraphy="--tf32")
    strongly_typed: bool = row("--stronglyTyped", SWITCH, "Take precision from the model's types.",
        since=(10, 0), until=_STRONG_TYPING, needs="NetworkDefinitionCreationFlag.STRONGLY_TYPED",
        polygraphy="--strongly-typed")
    pools: tuple[tuple[str, float], ...] = row("--memPoolSize", values.POOL_SIZES,
        "Limit memory pools; --workspace=SIZE limits that one. A bare size is MiB.",
        aliases={"--workspace": "workspace:"}, formerly=("--workspace", (8, 4)), polygraphy="--pool-limit")
    tactic_sources: Switches = row("--tacticSources", values.TACTIC_CHANGES, "Change the default tactic sources.",
        polygraphy="--tactic-sources")
    optimization_level: int | None = row("--builderOptimizationLevel", number(5), "How hard the builder searches.",
        since=(8, 6), sets="IBuilderConfig.builder_optimization_level", polygraphy="--builder-optimization-level",
        varied=Varied("optimization level", {"3": None, "4": 4, "2": 2, "5": 5, "1": 1, "0": 0}, cautious="0"))
    previews: Switches = row("--preview", values.PREVIEW_CHANGES, "Turn preview features on or off.",
        since=(8, 5), polygraphy="--preview-features")
    sparsity: str | None = row("--sparsity", choice("disable", "enable", "force"), "Allow sparse kernels.",
        polygraphy="--sparse-weights", varied=Varied("sparsity", {"disable": None, "enable": "enable"}))
    refit: bool = row("--refit", SWITCH, "Build a refittable engine.",
        sets="BuilderFlag.REFIT", polygraphy="--refittable", varied=Varied("refit", {"off": False, "on": True}))
    hardware_compatibility: str | None = row("--hardwareCompatibilityLevel",
        choice("none", "ampere+", "sameComputeCapability"), "Build for other GPUs too; not on TensorRT-RTX.",
        since=(8, 6), polygraphy="--hardware-compatibility-level",
        varied=Varied("hardware compatibility", {"none": None}, keeps_target=False))
    compute_capabilities: tuple[int, ...] = row("--computeCapabilities", values.COMPUTE_CAPABILITIES,
        "The GPUs that TensorRT-RTX builds for.", polygraphy="--compute-capabilities")
    dla_core: int | None = row("--useDLACore", number(), "Build for a DLA core.",
        polygraphy="--use-dla", varied=Varied("device", {"GPU instead of DLA": None}, keeps_target=False))
    gpu_fallback: bool = row("--allowGPUFallback", SWITCH, "Put the layers that DLA lacks on the GPU.",
        requires="--useDLACore", polygraphy="--allow-gpu-fallback", varied=Varied("GPU fallback", {"on": True}))
    shapes: tuple[ShapeRange, ...] = row("--minShapes", values.SHAPES,
        "The range of the input shapes; --shapes gives one shape for all three.",
        aliases={"--optShapes": "", "--maxShapes": "", "--shapes": ""}, polygraphy="--trt-min-shapes", names="inputs")
    static_plugins: tuple[str, ...] = row("--staticPlugins", values.LIBRARY,
        "Load a plugin library that registers itself. Repeatable.",
        aliases={"--plugins": ""}, formerly=("--plugins", (8, 6)), polygraphy="--plugins", names="files")
    dynamic_plugins: tuple[str, ...] = row("--dynamicPlugins", values.LIBRARY,
        "Load a plugin library through the registry. Repeatable.",
        since=(8, 6), needs="IPluginRegistry.load_library", polygraphy="--plugins", names="files")
    layer_precisions: tuple[tuple[str, str], ...] = row("--layerPrecisions", values.LAYER_TYPES,
        "Set layers' precisions in a weakly typed network. One * in a name is a wildcard.",
        requires="--precisionConstraints", polygraphy="--layer-precisions", names="layers",
        varied=Varied("layer precisions", {"none": ()}))
    precision_constraints: str | None = row("--precisionConstraints", choice("none", "obey", "prefer"),
        "How strictly layer precisions are kept.", polygraphy="--precision-constraints")
    input_formats: tuple[str, ...] = row("--inputIOFormats", values.IO_FORMATS, "One for all inputs, or one for each.")
    output_formats: tuple[str, ...] = row("--outputIOFormats", values.IO_FORMATS, "The same for the outputs.")
    calibration: str | None = row("--calib", values.FILE, "An int8 calibration cache. It is never written.",
        requires="--int8", polygraphy="--calibration-cache", names="files")
    max_aux_streams: int | None = row("--maxAuxStreams", number(), "The most streams that the engine may add.",
        since=(8, 6), sets="IBuilderConfig.max_aux_streams", polygraphy="--max-aux-streams")
    device: int | None = row("--device", number(), "The GPU to build on; by default, all that are like the first.")
    # fmt: on

    def given(self) -> Iterator[tuple[str, Flag, Any]]:
        """The field, flag and value of each setting that is not at its default."""
        for name, flag in FLAGS.items():
            if (value := getattr(self, name)) != flag.value.default:
                yield name, flag, value

    def flags(self) -> list[str]:
        """The complete canonical flags: switches first, `--name=value`, sizes in bare MiB, all three shape flags."""
        words = [word for _, flag, value in self.given() for word in flag.value.spelled(flag.name, value)]
        return sorted(words, key=lambda word: "=" in word)

    def changed(self, name: str, value: object) -> Settings:
        return replace(self, **{name: value})  # type: ignore[arg-type]

    def only(self, wanted: Callable[[Flag], object]) -> Settings:
        return Settings(**{name: value for name, flag, value in self.given() if wanted(flag)})

    def side_files(self) -> list[str]:
        values = (value for _, flag, value in self.given() if flag.names == "files")
        return [path for value in values for path in ([value] if isinstance(value, str) else value)]

    def with_files(self, renamed: Callable[[str], str]) -> Settings:
        return self._mapped("files", lambda old: renamed(old) if isinstance(old, str) else tuple(map(renamed, old)))

    def model_names(self) -> list[str]:
        """The inputs and layers that the flags name."""
        layers = (layer for _, flag, value in self.given() if flag.names == "layers" for layer, _ in value)
        return [*(shape.name for shape in self.shapes), *layers]

    def with_layers(self, renamed: Callable[[str], Iterable[str]]) -> Settings:
        """Each entry for a layer goes to the names given for it. A layer's own entry beats a wildcard's."""

        def entries(old: tuple[tuple[str, object], ...]) -> object:
            new: dict[str, object] = {}
            for layer, value in old:
                new |= {name: value for name in renamed(layer) if "*" not in layer or name not in new}
            return tuple(new.items())

        return self._mapped("layers", entries)

    def with_pool(self, pool: str, mib: float | None) -> Settings:
        """A copy with one pool's size changed; None restores its default."""
        sizes = {**dict(self.pools), pool: mib}
        return replace(self, pools=tuple((name, size) for name, size in sizes.items() if size is not None))

    def resets(self) -> Iterator[Settings]:
        """A copy for each choice that differs from the default, with that one choice undone."""
        for name, flag, value in self.given():
            if name not in ("shapes", "device"):
                yield from (self.changed(name, rest) for rest in flag.value.resets(value))

    def _mapped(self, names: str, change: Callable[[Any], Any]) -> Settings:
        return replace(self, **{name: change(value) for name, flag, value in self.given() if flag.names == names})


FLAGS: dict[str, Flag] = {field.name: field.metadata["flag"] for field in fields(Settings)}
"""By the name of their field."""
