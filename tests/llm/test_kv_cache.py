"""The paged cache: what it takes, keeps and gives back."""

import pytest

from anygemm.core.errors import ArgumentError, OutOfMemoryError, SizeError
from anygemm.llm.kv_cache import KvCache, LayerShape
from anygemm.runtime.internals import engine_of
from tests.attention_oracle import Case, Sequences
from tests.oracle import simulated

LAYERS = [LayerShape(2, 64), LayerShape(1, 256)]


def cache_on(**limits):
    return KvCache(engine_of(simulated("minimal", **limits)), LAYERS)


def test_it_keeps_its_contents_when_it_grows():
    sequences = Sequences(Case(1, 1, 16), engine_of(simulated("nvidia")))
    sequences.attend([(0, 0, 70)])
    before = sequences.cache.generation, sequences.cache.nbytes
    sequences.attend([(slot, 0, 1) for slot in range(1, 20)] + [(0, 70, 1)])
    assert (sequences.cache.generation, sequences.cache.nbytes) == (before[0] + 1, 2 * before[1])


def test_pages_are_given_back_and_taken_again():
    cache = cache_on()
    assert cache.nbytes < 1024
    cache.place([(0, 0, 1000)], 1000)
    generation = cache.generation
    assert [cache.layer(i)[1].view.shape for i in (0, 1)] == [
        (16, 2, 2, 64, 64),
        (16, 2, 1, 64, 256),
    ]
    cache.cut(0, 129)
    assert (cache.length(0), cache.pages_in_use) == (129, 3)
    cache.place([(1, 0, 900), (0, 10, 1)], 901)  # fits only since the second goes back
    assert (cache.pages_in_use, cache.generation) == (16, generation)
    cache.cut(0)
    cache.cut(1)
    assert cache.pages_in_use == 0


def test_a_layer_may_fill_a_binding_exactly():
    cache = cache_on(max_binding_bytes=2 << 20)
    cache.place([(0, 0, 1)], 1)
    cache.place([(0, 1, 2047)], 2047)
    assert cache.layer(1)[0].nbytes == 2 << 20


def test_passes_of_like_size_share_a_shape():
    cache = cache_on()
    passes = [cache.place([(0, 0, count)], 64) for count in (50, 57, 64)]
    assert len({(shape, table.shape) for shape, table in passes}) == 1


@pytest.mark.parametrize(
    ("limits", "error"),
    [({"max_binding_bytes": 2 << 20}, SizeError), ({"memory_bytes": 5 << 20}, OutOfMemoryError)],
)
def test_nothing_is_lost_when_there_is_no_room(limits, error):
    cache = cache_on(**limits)
    cache.place([(0, 0, 100)], 100)
    with pytest.raises(error):
        cache.place([(0, 50, 1), (1, 0, 4000)], 4001)
    assert (cache.length(0), cache.length(1), cache.pages_in_use) == (100, 0, 2)
    cache.place([(0, 100, 1000)], 1000)


@pytest.mark.parametrize("runs", [[(0, 1, 1)], [(0, 0, 1), (0, 0, 1)], [(0, 0, 9)], [(0, 0, 0)]])
def test_runs_that_make_no_pass_are_refused(runs):
    with pytest.raises(ArgumentError):
        cache_on().place(runs, 8)
