"""Sharing, windows and snapshots: whatever is done to sequences, each finds its own past."""

import numpy as np
import pytest

from anygemm.core.errors import ArgumentError, SizeError
from anygemm.core.ops.attention import HEADER, PAGE, PassShape
from anygemm.core.ops.delta_net import NO_STATE, ROW
from anygemm.llm.kv_cache import KvCache, LayerShape, Recurrent, Run, layer_bytes
from anygemm.runtime.internals import engine_of
from anygemm.runtime.recording import Recording
from tests.oracle import simulated

WINDOW = 100
FULL, SLIDING, STATE = LayerShape(1, 8), LayerShape(1, 8, WINDOW), Recurrent(1, 8, 2)
MODELS = {
    "plain": [FULL],
    "sliding": [SLIDING, FULL],
    "recurrent": [STATE, FULL],
    "all": [STATE, SLIDING, FULL],
}


def cache_of(layers):
    return KvCache(engine_of(simulated("minimal")), layers)


class Model:
    """Does what kernels do with the tables. A position holds a number that no other has had."""

    def __init__(self, layers):
        self.engine, self.layers = engine_of(simulated("minimal")), layers
        self.cache, self.ids, self.last_id = KvCache(self.engine, layers), {}, 0

    def run(self, runs):
        shape, table = self.cache.place(runs, sum(run.tokens for run in runs) + 2)
        firsts = np.cumsum([0, *(run.tokens for run in runs)]).tolist()
        for slot, start, tokens, *_ in runs:
            new = range(self.last_id + 1, self.last_id + 1 + tokens)
            self.ids[slot], self.last_id = [*self.ids.get(slot, [])[:start], *new], new[-1]
        for number, layer in enumerate(self.layers):
            memory, spec = self.cache.layer(number)
            words = self.engine.download(memory, 0, memory.nbytes).view("i4")
            pages = words[: spec.view.shape[0] * layer.page_bytes // 4].reshape(
                spec.view.shape[0], -1
            )
            own = table[self.cache.table_part(number, shape)][: -shape.tokens]
            rows = own.reshape(-1, ROW if layer is STATE else shape.row_length)
            rows = {row[0]: row for row in rows if row[1]}
            work = [(rows[first], run) for first, run in zip(firsts, runs, strict=False)]
            (self.recur if layer is STATE else self.attend)(layer, pages, work)
            self.engine.backend.write(memory.buffer, 0, words.view("u1"))

    def attend(self, layer, pages, work):
        for row, run in work:
            at = np.arange(run.start, run.start + run.tokens)
            pages[row[HEADER + at // PAGE], at % PAGE] = self.ids[run.slot][run.start :]
        for row, run in work:
            ids = self.ids[run.slot]
            at = np.arange(max(run.start + 1 - layer.window, 0) if layer.window else 0, len(ids))
            assert pages[row[HEADER + at // PAGE], at % PAGE].tolist() == ids[at[0] :]

    def recur(self, layer, states, work):
        for row, run in work:
            (source, target, mark, marked), ids = row[2:], self.ids[run.slot]
            others = [number for other, _ in work if other is not row for number in other[[3, 5]]]
            assert source == NO_STATE or source not in others
            assert (0 if source == NO_STATE else states[source, 0]) == [0, *ids][run.start]
            if mark:
                states[marked, 0] = ids[run.start + mark - 1]
            states[target, 0] = ids[-1]


@pytest.mark.parametrize("is_reserved", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_random_passes_cuts_and_forks(name, is_reserved):
    rng, model = np.random.default_rng(is_reserved), Model(MODELS[name])
    cache, reused = model.cache, 0
    if is_reserved:
        cache.reserve([700] * 4, 256, is_final=True)
    generation = cache.generation
    for _ in range(150):
        source, slot = rng.integers(4, size=2).tolist()
        most = max(cache.length(source) - int(rng.choice([0, 3, 9, 70, 300, 700])), 0)
        if rng.integers(3):
            promised = cache.reusable(source, most)
            assert cache.fork(source, slot, most) == promised <= most
            assert promised == most or name != "plain"
            model.ids[slot], reused = model.ids.get(source, [])[:promised], reused + bool(promised)
        runs = []
        for slot in rng.permutation(4)[: rng.integers(1, 5)].tolist():
            tokens, start = int(rng.choice([1, 5, 41, 64])), cache.length(slot)
            start = start if start + tokens <= 700 else 0
            drafts = int(rng.choice([0, 0, min(4, tokens - 1)]))
            runs.append(Run(slot, start, tokens, drafts, start + int(rng.integers(100))))
        model.run(runs)
    assert reused > 20
    assert cache.generation == generation or not is_reserved
    for slot in range(4):
        cache.cut(slot)
    assert cache.pages_in_use == 0


def test_a_common_prefix_is_held_once():
    cache = cache_of([FULL])
    cache.place([(0, 0, 650)], 650)
    assert [cache.fork(0, slot, 645) for slot in (1, 2)] == [645, 645]
    assert cache.pages_in_use == 11
    cache.place([(1, 645, 1), (2, 645, 1)], 2)
    assert cache.pages_in_use == 13


def test_a_sliding_layer_keeps_its_window_its_drafts_and_its_snapshots():
    cache = cache_of([SLIDING])
    for start in range(0, 6400, 64):
        cache.place([Run(0, start, 64, snapshot=1000)], 64)
    assert (cache.pages_in_use, cache.layer(0)[1].view.shape[0]) == (3 + 2, 16)
    cache.place([Run(0, 6400, 200, drafts=199)], 200)
    cache.place([(1, 0, 1)], 1)
    assert [cache.reusable(0, it) for it in (6402, 3000, 997, 900)] == [6402, 1000, 997, 0]
    with pytest.raises(ArgumentError, match="but from 1000"):
        cache.place([(0, 3000, 1)], 1)


def test_a_final_reservation_takes_what_was_said_and_never_grows():
    cache = cache_of(MODELS["all"])
    cache.reserve([640, 640], 64, is_final=True)
    sizes = [cache.layer(i)[1].view.shape[0] * it.page_bytes for i, it in enumerate(MODELS["all"])]
    assert sizes == layer_bytes(MODELS["all"], [640, 640], 64)
    assert cache.has_room([640, 600], 64)
    assert not cache.has_room([640, 641], 64)
    for start in range(0, 1280, 64):
        cache.place([(0, start, 64)], 64)
    before = cache.generation, cache.pages_in_use
    assert not cache.fits([(1, 0, 1)])
    with pytest.raises(SizeError, match="full"):
        cache.place([(1, 0, 1)], 1)
    assert (cache.generation, cache.pages_in_use) == before
    assert cache.fits([(1, 0, 1), (0, 0, 1)])
    shape = PassShape(8, 2, 4, 512)
    assert len(cache.place([], 8, shape)[1]) == cache.table_length(shape)


def test_snapshots_give_way_when_the_cache_cannot_grow():
    state = Recurrent(1, 64, 2)
    engine = engine_of(simulated("minimal", max_binding_bytes=2 * state.page_bytes))
    cache = KvCache(engine, [state])
    for start in (0, 10):
        cache.place([Run(0, start, 10, snapshot=start + 5)], 10)
    assert [cache.reusable(0, it) for it in (7, 17)] == [0, 15]


@pytest.mark.parametrize("run", [Run(2, 0, 40 * PAGE), Run(1, 5, 1)], ids=["grows", "copies"])
def test_a_pass_inside_a_recording_is_refused_before_it_loses_pages(run):
    model = Model([FULL])
    model.run([Run(0, 0, 9)])
    model.ids[1] = model.ids[0][: model.cache.fork(0, 1, 5)]
    with pytest.raises(ArgumentError, match="cannot be recorded"), Recording(model.engine):
        model.cache.place([run], run.tokens)
    model.run([Run(0, 9, 1), Run(1, model.cache.length(1), 1)])
