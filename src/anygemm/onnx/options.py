"""ONNX Runtime's options and providers. Only a device and a precision have an effect here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from anygemm.core.errors import ArgumentError
from anygemm.runtime.device import Device

PROVIDER = "AnygemmExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise ArgumentError(f"These options have no entry {key!r}. Add it first.")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Options):
    """They tune ONNX Runtime's threads, memory, optimiser and logs, and have no effect here."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Every recording is made for fixed sizes anyway."""

    add_free_dimension_override_by_denotation = add_free_dimension_override_by_name

    def has_providers(self) -> bool:
        return False


@dataclass(slots=True)
class RunOptions(_Options):
    """Only `terminate` has an effect: a run that finds it set raises before it starts."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


def get_available_providers() -> list[str]:
    """Libraries check that the CPU's is listed. A session that names it runs on the device too."""
    return [PROVIDER, "CPUExecutionProvider"]


def get_device() -> str:
    """Libraries take "GPU" to mean that they may pass CUDA's pointers."""
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """No effect, since sessions write no log."""


def disable_telemetry_events() -> None:
    """No effect, since there are none."""


class Placement(NamedTuple):
    device: Device | str | None = None
    precision: str | None = None


INSTALLED: dict[str, Any] = {}
"""The defaults that `install` was given."""


def placement(
    second: Any,
    third: Any,
    providers: Any,
    provider_options: Sequence[Mapping[str, Any]] | None,
    now: Placement | None = None,
) -> Placement:
    """After the model come our device and precision, or ONNX Runtime's options and providers."""
    device = None if hasattr(second, "graph_optimization_level") else second  # or its own class
    precision = third
    if isinstance(third, list | tuple):
        if providers is not None:
            raise ArgumentError("The providers are given both by position and by name. Drop one.")
        precision, providers = None, third
    chosen = (now._asdict() if now else INSTALLED) | _own_options(providers or [], provider_options)
    given = {"device": device, "precision": precision}
    found = Placement(**chosen | {name: it for name, it in given.items() if it is not None})
    if found.precision not in (None, "f32", "split", "f16"):
        raise ArgumentError(
            f"A model has no precision {found.precision!r}. Use f32, split, f16 or None."
        )
    return found


def _own_options(providers: Any, options: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    try:
        pairs: list[Any] = [(it, {}) if isinstance(it, str) else it for it in providers]
        if options:
            pairs = list(zip(providers, options, strict=True))
        own = dict(dict(pairs).get(PROVIDER) or {})
    except (TypeError, ValueError):
        raise ArgumentError(
            "Give `providers` as a list of names, with as many dicts in `provider_options`, or as "
            f"a list of pairs of a name and a dict, not as {providers!r} and {options!r}."
        ) from None
    if unknown := sorted(own.keys() - set(Placement._fields)):
        raise ArgumentError(f"{PROVIDER} has the options device and precision, not {unknown}.")
    return own
