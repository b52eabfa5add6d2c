"""Builder settings, and their canonical spelling as trtexec flags."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

Dims = tuple[int, ...]


@dataclass(frozen=True)
class ShapeRange:
    """One input's optimization profile. For a shape tensor the numbers are its values."""

    name: str
    min: Dims
    opt: Dims
    max: Dims


@dataclass(frozen=True)
class Settings:
    """Everything that affects a build. A field at its default means "what trtexec would do"."""

    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    best: bool = False
    no_tf32: bool = False
    strongly_typed: bool = False
    pools: tuple[tuple[str, float], ...] = ()
    """trtexec's pool name and its size in MiB."""
    tactic_sources: tuple[tuple[str, bool], ...] = ()
    """Changes to the default set: an upper-case name, and whether it is on."""
    optimization_level: int | None = None
    previews: tuple[tuple[str, bool], ...] = ()
    """trtexec's feature name, and whether it is on."""
    sparsity: str | None = None
    refit: bool = False
    hardware_compatibility: str | None = None
    compute_capabilities: tuple[int, ...] = ()
    dla_core: int | None = None
    gpu_fallback: bool = False
    shapes: tuple[ShapeRange, ...] = ()
    static_plugins: tuple[str, ...] = ()
    dynamic_plugins: tuple[str, ...] = ()
    layer_precisions: tuple[tuple[str, str], ...] = ()
    precision_constraints: str | None = None
    input_formats: tuple[str, ...] = ()
    output_formats: tuple[str, ...] = ()
    calibration: str | None = None
    device: int | None = None

    def flags(self) -> list[str]:
        """The complete canonical flags: `--name=value`, sizes in bare MiB, all three shape flags."""
        switches = {
            "fp16": self.fp16,
            "bf16": self.bf16,
            "int8": self.int8,
            "best": self.best,
            "noTF32": self.no_tf32,
            "stronglyTyped": self.strongly_typed,
            "refit": self.refit,
            "allowGPUFallback": self.gpu_fallback,
        }
        values = [
            ("memPoolSize", ",".join(f"{pool}:{spell_mib(size)}" for pool, size in self.pools)),
            ("tacticSources", _signed(self.tactic_sources)),
            ("builderOptimizationLevel", self.optimization_level),
            ("preview", _signed(self.previews)),
            ("sparsity", self.sparsity),
            ("hardwareCompatibilityLevel", self.hardware_compatibility),
            ("computeCapabilities", ",".join(map(str, self.compute_capabilities))),
            ("useDLACore", self.dla_core),
            *((f"{bound}Shapes", self._shapes_at(bound)) for bound in ("min", "opt", "max")),
            *(("staticPlugins", path) for path in self.static_plugins),
            *(("dynamicPlugins", path) for path in self.dynamic_plugins),
            ("layerPrecisions", ",".join(f"{layer}:{dtype}" for layer, dtype in self.layer_precisions)),
            ("precisionConstraints", self.precision_constraints),
            ("inputIOFormats", ",".join(self.input_formats)),
            ("outputIOFormats", ",".join(self.output_formats)),
            ("calib", self.calibration),
            ("device", self.device),
        ]
        return [f"--{name}" for name, on in switches.items() if on] + [
            f"--{name}={value}" for name, value in values if value not in (None, "")
        ]

    def side_files(self) -> list[str]:
        """The plugins and the calibration cache."""
        return [*self.static_plugins, *self.dynamic_plugins, *filter(None, [self.calibration])]

    def model_names(self) -> list[str]:
        """The inputs and layers that the flags name."""
        return [*(shape.name for shape in self.shapes), *(layer for layer, _ in self.layer_precisions)]

    def with_pool(self, pool: str, mib: float | None) -> Settings:
        """A copy with one pool's size changed; None restores its default."""
        sizes = {**dict(self.pools), pool: mib}
        return replace(self, pools=tuple((name, size) for name, size in sizes.items() if size is not None))

    def resets(self) -> Iterator[Settings]:
        """A copy for each choice that differs from the default, with that one choice undone.

        Shapes and IO formats describe the model's tensors, so they are undone whole or not at all.
        """
        for field in fields(self):
            value = getattr(self, field.name)
            if value == field.default or field.name in ("shapes", "device"):
                continue
            if isinstance(value, tuple) and field.name not in ("input_formats", "output_formats"):
                undone: list[object] = [value[:index] + value[index + 1 :] for index in range(len(value))]
            else:
                undone = [field.default]
            yield from (replace(self, **{field.name: rest}) for rest in undone)  # type: ignore[arg-type]

    def _shapes_at(self, bound: str) -> str:
        return ",".join(
            f"{_quoted(shape.name)}:{'x'.join(map(str, getattr(shape, bound))) or 'scalar'}" for shape in self.shapes
        )


def spell_mib(size: float) -> str:
    """A size as trtexec reads it on every release: no unit, no exponent."""
    return f"{size:.20f}".rstrip("0").rstrip(".") if size < 1e-4 else repr(float(size)).removesuffix(".0")


def _signed(choices: tuple[tuple[str, bool], ...]) -> str:
    return ",".join(("+" if on else "-") + name for name, on in choices)


def _quoted(name: str) -> str:
    return f"'{name}'" if "," in name else name
