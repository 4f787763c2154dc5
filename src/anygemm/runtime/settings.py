"""The environment variables, read here and nowhere else."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from anygemm.core.caps import Caps
from anygemm.core.errors import ArgumentError
from anygemm.layouts import LAYOUTS

_FEATURES = ("coopmat", "fragments", "subgroups", "f16", "int8", "profile")
_TABLES = {"all": ("user", "shipped"), "user": ("user",), "shipped": ("shipped",), "none": ()}


def _read(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _check(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise ArgumentError(f"{name} holds {value!r}. Use {', '.join(allowed)}, or unset it.")
    return value


def default_device() -> str | None:
    return _read("ANYGEMM_DEVICE") or None


def default_layout() -> str | None:
    value = _read("ANYGEMM_LAYOUT")
    return _check("ANYGEMM_LAYOUT", value, LAYOUTS) if value else None


def disabled_features() -> frozenset[str]:
    names = _read("ANYGEMM_DISABLE").replace(",", " ").split()
    return frozenset(_check("ANYGEMM_DISABLE", name, _FEATURES) for name in names)


def tables() -> tuple[str, ...]:
    """The tuning tables that are read."""
    return _TABLES[_check("ANYGEMM_TABLES", _read("ANYGEMM_TABLES") or "all", _TABLES)]


def calibrates() -> bool:
    return _check("ANYGEMM_CALIBRATE", _read("ANYGEMM_CALIBRATE") or "1", ("0", "1")) == "1"


def cache_dir() -> Path:
    if folder := os.environ.get("ANYGEMM_CACHE_DIR", "").strip():
        return Path(os.path.expanduser(folder)).absolute()
    import platformdirs  # kept out of `import anygemm`

    return platformdirs.user_cache_path("anygemm", appauthor=False)


def without(caps: Caps, disabled: frozenset[str]) -> Caps:
    """`caps` less some features, and less whatever depends on them."""
    if "subgroups" in disabled:
        caps = replace(caps, subgroup_size=None, pinnable_sizes=(), max_subgroups=0, tiles=())
    if "f16" in disabled:
        caps = replace(caps, f16=False, f16_subnormals=False, tiles=())
    if "coopmat" in disabled:
        caps = replace(caps, tiles=())
    if "fragments" in disabled:
        caps = replace(caps, probes_orders=False)
    return replace(caps, int8_dot=False) if "int8" in disabled else caps
