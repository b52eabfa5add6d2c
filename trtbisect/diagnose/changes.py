"""The changes of setting that are worth trying on a failure."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trtbisect.builders.base import Toolchain
from trtbisect.settings import Settings

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
_AMPLE_WORKSPACE_MIB = 4096


@dataclass(frozen=True)
class Change:
    setting: str
    value: str
    apply: Callable[[Settings], Settings]
    keeps_target: bool = True
    """False if the engine would be for other hardware, which makes it a finding and not a workaround."""
    cautious: bool = False
    """It takes options away from the builder, so it can be combined with others that do."""


def precision_change(name: str) -> Change:
    flags = {"fp16": name == "fp16", "bf16": name == "bf16", "int8": name == "int8"}

    def apply(settings: Settings) -> Settings:
        no_tf32 = {"fp32": True, "tf32": False}.get(name, settings.no_tf32)
        calibration = settings.calibration if name == "int8" else None
        return replace(settings, no_tf32=no_tf32, calibration=calibration, **flags)  # type: ignore[arg-type]

    return Change("precision", name, apply)


def with_ample_workspace(settings: Settings, toolchain: Toolchain) -> Settings:
    """The default is all the memory there is, except on 8.2, where it is 16 MiB."""
    return settings.with_pool("workspace", _AMPLE_WORKSPACE_MIB if default_workspace_mib(toolchain) else None)


def default_workspace_mib(toolchain: Toolchain) -> int | None:
    return 16 if toolchain.product == "TensorRT" and (toolchain.version or "").startswith(("8.0", "8.2")) else None


def setting_changes(settings: Settings, toolchain: Toolchain) -> Iterator[Change]:
    """Everything but precision, roughly the least invasive first."""
    yield Change(
        "workspace",
        "unlimited" if default_workspace_mib(toolchain) is None else f"{_AMPLE_WORKSPACE_MIB} MiB",
        partial(with_ample_workspace, toolchain=toolchain),
    )
    for pool, _ in settings.pools:
        if pool != "workspace":
            yield Change(f"pool {pool}", "default", partial(Settings.with_pool, pool=pool, mib=None))
    for field, label, defaults in (
        ("tactic_sources", "tactic source", toolchain.tactic_sources),
        ("previews", "preview", toolchain.previews),
    ):
        for name, on in {**defaults, **dict(getattr(settings, field))}.items():
            switch = partial(_switched, field=field, name=name, on=not on, default=defaults.get(name))
            yield Change(f"{label} {name}", "off" if on else "on", switch, cautious=on)
    yield Change(
        "sparsity", "disable" if settings.sparsity else "enable", _set(sparsity=None if settings.sparsity else "enable")
    )
    current = 3 if settings.optimization_level is None else settings.optimization_level
    for level in (3, 4, 2, 5, 1, 0):
        if level != current:
            edit = _set(optimization_level=None if level == 3 else level)
            yield Change("optimization level", str(level), edit, cautious=level == 0)
    yield Change("refit", "off" if settings.refit else "on", _set(refit=not settings.refit))
    if settings.layer_precisions:
        yield Change("layer precisions", "none", _set(layer_precisions=(), precision_constraints=None))
    if settings.dla_core is not None and not settings.gpu_fallback:
        yield Change("GPU fallback", "on", _set(gpu_fallback=True))
    yield from _target_changes(settings, toolchain)


def _target_changes(settings: Settings, toolchain: Toolchain) -> Iterator[Change]:
    targets: list[tuple[str, str, dict[str, Any]]] = [
        ("compute capability", f"{target / 10:.1f}", {"compute_capabilities": (target,)})
        for target in toolchain.compute_capabilities
        if settings.compute_capabilities != (target,)
    ]
    if settings.hardware_compatibility:
        targets.append(("hardware compatibility", "none", {"hardware_compatibility": None}))
    if settings.dla_core is not None:
        targets.append(("device", "GPU instead of DLA", {"dla_core": None, "gpu_fallback": False}))
    return (Change(setting, value, _set(**fields), keeps_target=False) for setting, value, fields in targets)


def _set(**fields: Any) -> Callable[[Settings], Settings]:
    return lambda settings: replace(settings, **fields)


def _switched(settings: Settings, field: str, name: str, on: bool, default: bool | None) -> Settings:
    others = tuple(choice for choice in getattr(settings, field) if choice[0] != name)
    return _set(**{field: others if on == default else (*others, (name, on))})(settings)
