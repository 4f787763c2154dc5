"""The probe finds the element orders that a driver keeps to itself."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.backends import vulkan
from anygemm.backends.simulator import load_profile
from anygemm.core.errors import KernelError
from anygemm.kernels.setup.probe import Probe
from tests import oracle


@pytest.mark.parametrize(
    ("profile", "lanes"), [("nvidia", 32), ("rdna3", 64), ("rdna3", 32), ("arc", 16), ("xe2", 32)]
)
def test_the_hidden_orders_are_recovered(profile, lanes):
    hidden = load_profile(profile)
    assert all(tile.orders is None for tile in hidden.caps.tiles)
    found = oracle.caps_of(f"sim:{profile}").at(lanes).tiles
    assert found == hidden.true_tiles[lanes]


def test_orders_on_vulkan_cover_each_matrix():
    device = ag.Device(vulkan.adapters()[0])
    caps = oracle.caps_of(device)
    device.close()
    assert caps.tiles
    for tile in caps.tiles:
        shapes = {"a": (tile.m, tile.k), "b": (tile.k, tile.n), "sum": (tile.m, tile.n)}
        for use, shape in shapes.items():
            order = getattr(tile.orders, use)
            held = np.ndindex(caps.subgroup_size, len(order.elements))
            assert {order.place(*at) for at in held} == set(np.ndindex(shape))


TILE = load_profile("nvidia").true_tiles[32][0]
PROBE = Probe(replace(TILE, orders=None), 32)


def true_tables():
    tables = np.zeros(PROBE.found_bytes // 4, "<u4").reshape(3, 32, -1)
    for table, order in zip(tables, (TILE.orders.a, TILE.orders.b, TILE.orders.sum), strict=True):
        table[:, 0] = 8
        for lane, element in np.ndindex(32, 8):
            row, column = order.place(lane, element)
            table[lane, 1 + element] = row * 16 + column
    return tables


def test_true_tables_are_accepted():
    assert PROBE.orders(true_tables().ravel().view(np.uint8)) == TILE.orders


@pytest.mark.parametrize("matrix", range(3))
@pytest.mark.parametrize(
    ("where", "damage"),
    [
        (np.s_[[3, 5]], lambda part: part[::-1]),
        (np.s_[7, 1:3], lambda part: part[::-1]),
        (np.s_[:, 1:9], lambda part: part ^ part >> 1),
        (np.s_[:, 1:9], lambda part: part[::-1]),
        (np.s_[:, 1:9], lambda part: part // 2),
        (np.s_[:], lambda part: 0),
        (np.s_[:], lambda part: 0xFFFFFFFF),
        (np.s_[:, 0], lambda part: 4),
    ],
    ids=["lanes", "elements", "swizzled", "backwards", "repeats", "zeros", "unwritten", "short"],
)
def test_irregular_tables_are_rejected(matrix, where, damage):
    tables = true_tables()
    tables[matrix][where] = damage(tables[matrix][where].copy())
    assert PROBE.orders(tables.ravel().view(np.uint8)) is None


def test_an_irregular_driver_still_uses_its_matrix_cores(monkeypatch):
    monkeypatch.setattr(Probe, "orders", lambda self, found: None)
    device, x = oracle.simulated("nvidia"), oracle.gaussian(40, 64)
    sample = oracle.Sample.random("Q4_0", 48, 64)
    assert oracle.check(x, sample, device).kernel == "staged"
    for kernel in ("direct", "few_rows", "one_pass"):
        with pytest.raises(KernelError, match="no regular element order"):
            ag.linear(x, sample.on(device), kernel=kernel)
