import functools
import os

import pytest

from anygemm.kernels.matmul.base import Product
from tests.cli.conftest import model, run  # noqa: F401, fixtures
from tests.oracle import simulated


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """A folder for each test, so that no other test meets its tables."""
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


_traced = functools.cache(Product.program)


@pytest.fixture(autouse=True)
def _short_and_alike(monkeypatch):
    """Rounds grow with the cores. Tests share traces, but for the kernel that they break."""
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(
        Product,
        "program",
        lambda self: (_traced.__wrapped__ if self.name == "matvec" else _traced)(self),
    )


@pytest.fixture
def device():
    return simulated("nvidia")
