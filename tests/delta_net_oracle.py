"""A delta-net layer on a device, beside the recurrence in float64 on each whole sequence."""

from dataclasses import dataclass

import numpy as np

from anygemm.core.op import F32, I32, TensorSpec
from anygemm.core.ops.delta_net import DeltaNet, table_length
from anygemm.core.views import View
from anygemm.llm.kv_cache import KvCache, Recurrent, Run

EPSILON = 1e-6


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


@dataclass
class Layer:
    """A token's projections are one row, as from a fused product."""

    heads: int
    key_heads: int
    size: int
    taps: int = 4
    odd: bool = False  # rows start anywhere

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(self.size)
        channels = (2 * self.key_heads + self.heads) * self.size
        widths = {"qkv": channels, "gate": self.heads * self.size}
        widths |= {"alpha": self.heads, "beta": self.heads}
        ends = np.cumsum([int(self.odd), *widths.values()]).tolist()
        self.columns = {name: slice(*ends[i : i + 2]) for i, name in enumerate(widths)}
        self.width = ends[-1] + -ends[-1] % 4 + self.odd
        weights = {
            "conv": rng.normal(0, 0.5, (channels, self.taps)),
            "a": -np.geomspace(0.002, 16, self.heads),  # from a long memory to none
            "dt_bias": rng.normal(size=self.heads),
            "norm": rng.normal(1, 0.2, self.size),
        }
        self.weights = {name: it.astype(F32) for name, it in weights.items()}

    def draw(self, tokens):
        return self.rng.standard_normal((tokens, self.width), F32)

    def op(self, shape, state):
        def spec(shape, dtype=F32):
            return TensorSpec(View.contiguous(shape), dtype)

        rows = View.contiguous((shape.tokens, self.width))
        specs = {
            name: TensorSpec(rows.indexed((..., it)), F32) for name, it in self.columns.items()
        }
        specs |= {name: spec(it.shape) for name, it in self.weights.items()}
        y, table = spec(specs["gate"].view.shape), spec((table_length(shape),), I32)
        return DeltaNet(**specs, state=state, table=table, y=y, shape=shape, epsilon=EPSILON)

    def expected(self, rows):
        qkv, gate, alpha, beta = (rows[:, it].astype(float) for it in self.columns.values())
        conv, a, dt_bias, norm = self.weights.values()
        padded = np.pad(qkv, [(self.taps - 1, 0), (0, 0)])
        x = sum(padded[tap : tap + len(rows)] * conv[:, tap] for tap in range(self.taps))
        x = (x * sigmoid(x)).reshape(len(rows), -1, self.size)
        q, k, v = np.split(x, [self.key_heads, 2 * self.key_heads], axis=1)
        q, k = (it / np.sqrt(np.sum(it**2, axis=2, keepdims=True) + 1e-6) for it in (q, k))
        decay, beta = np.exp(a * np.log1p(np.exp(alpha + dt_bias))), sigmoid(beta)
        o = np.empty_like(v)
        for h in range(self.heads):
            state = np.zeros((self.size, self.size))
            for t, key in enumerate(k[:, h % self.key_heads]):
                state *= decay[t, h]
                state += np.outer(key, beta[t, h] * (v[t, h] - key @ state))
                o[t, h] = q[t, h % self.key_heads] @ state / np.sqrt(self.size)
        o = o / np.sqrt(np.mean(o**2, axis=2, keepdims=True) + EPSILON) * norm
        return o.reshape(gate.shape) * gate * sigmoid(gate)


class Sequences:
    """A cache on a device, beside the rows that each of its sequences has been given."""

    def __init__(self, layer, engine):
        self.layer, self.engine, self.given = layer, engine, {}
        self.cache = KvCache(engine, [Recurrent(layer.heads, layer.size, layer.taps)])

    def upload(self, array):
        return self.engine.upload(array.ravel().view("u1"))

    def fork(self, source, slot, length):
        self.given[slot] = self.given[source]
        return self.cache.fork(source, slot, length)

    def run(self, runs, padding=0, rows=None):
        """Checks y, and returns the plan."""
        layer, runs = self.layer, [Run(*it) for it in runs]
        count = sum(run.tokens for run in runs)
        rows = layer.draw(count + padding) if rows is None else rows
        rows[count:] = np.nan
        shape, table = self.cache.place(runs, len(rows))
        state, spec = self.cache.layer(0)
        op = layer.op(shape, spec)
        memory = {name: self.upload(it) for name, it in layer.weights.items()}
        memory |= dict.fromkeys(layer.columns, self.upload(rows))
        y = self.upload(np.full(op.y.view.shape, np.nan, F32))
        self.engine.run(op, {**memory, "state": state, "table": self.upload(table), "y": y})
        found = self.engine.download(y, 0, 4 * op.y.view.reach().stop).view(F32)
        found = found.reshape(len(rows), -1)
        assert not found[count:].any()
        for slot, start, tokens, *_ in runs:
            own = np.concatenate([self.given.get(slot, rows)[:start], rows[:tokens]])
            self.given[slot], expected = own, layer.expected(own)[start:]
            errors = np.linalg.norm(found[:tokens] - expected, axis=1)
            assert (errors <= 1e-4 * np.linalg.norm(expected, axis=1)).all(), (slot, errors)
            rows, found = rows[tokens:], found[tokens:]
        return self.engine.plan(op)
