"""Tables read by arithmetic give what indexing would, while tracing and on a device."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygemm.backends.simulator import Simulator, load_profile
from anygemm.lang import typed, u32
from anygemm.lang.tables import lookup, weigh_bits
from tests.lang.cases import Runner

TABLES = [(5,), (0, 16), (3, 4, 5), (0, 16, 128, 144), (7, 7, 9, 9), (0, 32, 8, 40, 16, 48, 24, 56)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 8, 16]), max_size=6), st.integers(0, 255))
def test_weighing_bits(weights, index):
    assert weigh_bits(index, weights) == sum(w for bit, w in enumerate(weights) if index >> bit & 1)


@pytest.mark.parametrize("table", TABLES, ids=str)
def test_lookup(table):
    assert tuple(lookup(table, at) for at in range(len(table))) == table
    with closing(Simulator(load_profile("minimal"))) as backend:
        Runner(backend).map(
            lambda index: {"entry": typed(lookup(table, index), u32)},
            [np.arange(len(table), dtype=np.uint32)],
            {"entry": np.array(table, np.uint32)},
        )


@pytest.mark.parametrize("table", [(0, 1, 2, 4), (0, 1, 2, 3, 4, 5, 7, 6)], ids=str)
def test_a_table_that_is_no_sum_of_bits_is_refused(table):
    with pytest.raises(ValueError, match="do not add up"):
        lookup(table, 0)
