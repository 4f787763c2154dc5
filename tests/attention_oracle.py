"""Attention in float64, a token and a head at a time, and random cases to hold against it."""

from dataclasses import dataclass, field

import numpy as np

from anygemm.core.op import TensorSpec
from anygemm.core.ops.attention import (
    Attention,
    Causal,
    Contiguous,
    HeadNorm,
    MaskTensor,
    Paged,
    Rope,
    Temperature,
    Window,
)
from anygemm.core.views import View
from anygemm.llm.kv_cache import KvCache, LayerShape
from anygemm.planner.choose import choice_refusal, plan_choice

_MOST_POSITIONS = 1024


@dataclass
class Case:
    """`choose` gives the `Choice` for an op; without it, the engine plans and checks its own."""

    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    causal: bool = True
    window: int | None = None
    mask: str | None = None  # its dtype
    scale: float | None = None
    softcap: float | None = None
    sinks: bool = False
    norm: bool = False
    norm_values: bool = False
    temperature: bool = False
    gate: bool = False
    format: str = "f16"  # of the cache
    precision: str = "f32"
    span: int = 0
    adjacent: bool = False
    dtype: str = "f4"
    odd: bool = False  # operands are unaligned
    choose: object = None
    seed: int = 0
    plans: list = field(default_factory=list, repr=False)

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(self.seed)
        self.vectors = {"sinks": rng.standard_normal(self.heads, "f4") * 2} if self.sinks else {}
        for name in ("q_norm", "k_norm") if self.norm else ():
            self.vectors[name] = rng.uniform(0.5, 1.5, self.size).astype("f4")
        if self.span:
            self.angles = np.outer(range(_MOST_POSITIONS), 0.7 ** np.arange(self.span // 2))
            turns = np.stack([np.cos(self.angles), np.sin(self.angles)], -1)
            self.vectors["rope"] = turns.reshape(-1, self.span).astype("f4")

    def gaussian(self, *shape):
        return self.rng.standard_normal(shape, "f4").astype(self.dtype)

    def random_mask(self, *shape):
        """Its first token sees nothing."""
        seen = self.rng.random(shape) < 0.7
        seen[..., 0, :, :] = False
        added = np.where(seen, self.rng.standard_normal(shape), -np.inf)
        return seen if self.mask == "?" else added.astype(self.mask)

    def prepared(self, name, x, position):
        x = x.astype(float)
        if self.norm and (name != "v" or self.norm_values):
            x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6)
            x *= self.vectors.get(f"{name}_norm", 1)
        if self.temperature and name == "q":
            x *= 1 + 0.1 * np.log(1 + position // 50)
        for pair in range(self.span // 2 * (name != "v")):
            i, j = (2 * pair, 2 * pair + 1) if self.adjacent else (pair, pair + self.span // 2)
            cos, sin = np.cos(self.angles[position, pair]), np.sin(self.angles[position, pair])
            x[:, i], x[:, j] = x[:, i] * cos - x[:, j] * sin, x[:, i] * sin + x[:, j] * cos
        return x

    def expected(self, q, keys, values, position, mask):
        """Of one token. Keys and values are [positions, heads, size]."""
        low = max(position + 1 - self.window, 0) if self.window else 0
        seen = slice(low, position + 1 if self.causal or self.window else len(keys))
        rows = []
        for head, query in enumerate(q.astype(float)):
            own = head * self.kv_heads // self.heads
            scores = keys[seen, own] @ query * (self.scale or self.size**-0.5)
            if self.softcap:
                scores = np.tanh(scores / self.softcap) * self.softcap
            weights = np.exp(scores)
            if mask is not None:
                given = mask[head, : len(keys)][seen]
                weights *= given if self.mask == "?" else np.exp(given.astype(float))
            total = weights.sum() + (np.exp(self.vectors["sinks"][head]) if self.sinks else 0)
            rows.append(weights @ values[seen, own] / (total or 1))
        return np.array(rows)

    def run(self, engine, kv, arrays, state=None):
        """q, k and v share a buffer, with NaN between them, and around y."""
        q, v, odd = arrays["q"], arrays.get("v", arrays["q"]), int(self.odd)
        given = [name for name in ("q", "k", "v", "gate") if name in arrays]
        shapes = {name: arrays[name].shape for name in given} | {"y": (*q.shape[:-1], v.shape[-1])}
        specs, end = {}, 0
        for name, shape in shapes.items():
            roomy = View.contiguous((*shape[:-1], shape[-1] * (1 + odd) + 8 - odd))
            view = roomy.indexed((..., slice(odd, shape[-1] * (1 + odd) + odd, 1 + odd)))
            specs[name] = TensorSpec(view._replace(offset=view.offset + end), q.dtype)
            end += roomy.reach().stop + -roomy.reach().stop % 8
        flat = np.full(end, np.nan, q.dtype)
        memory = {"y": engine.upload(flat.view("u1")), **(state or {})}
        for name in given:
            specs[name].view.over(flat)[...] = arrays[name]
        memory |= dict.fromkeys(given, engine.upload(flat.view("u1")))
        for name, array in (arrays | self.vectors).items():
            if name not in specs:
                specs[name] = TensorSpec(View.contiguous(array.shape), array.dtype)
                memory[name] = engine.upload(np.ascontiguousarray(array).ravel().view("u1"))
        band = Window(self.window) if self.window else Causal() if self.causal else None
        k_norm = specs.get("k_norm") if "k" in specs else None
        norm = HeadNorm(specs["q_norm"], k_norm, 1e-6, self.norm_values) if self.norm else None
        op = Attention(
            *map(specs.get, "qkvy"),
            kv,
            MaskTensor(specs["mask"], band) if self.mask else band,
            self.scale,
            self.softcap,
            specs.get("sinks"),
            norm,
            Rope(specs["rope"], self.adjacent) if self.span else None,
            Temperature(0.1, 50) if self.temperature else None,
            specs.get("gate"),
            self.precision,
        )
        choice = self.choose and self.choose(op)
        if choice:
            assert not choice_refusal(choice, op, engine.caps)
            plan = plan_choice(op, engine.caps, choice, "", {})
            memory["scratch"] = engine.upload(np.full(plan.scratch_bytes, 0xFF, "u1"))
            with engine:
                engine.backend.run(engine.bind(plan.dispatches, memory))
        else:
            engine.run(op, memory)
            plan = engine.plan(op)
        self.plans.append(plan)
        found = engine.download(memory["y"], 0, flat.nbytes).view(q.dtype)
        y = specs["y"].view.over(found).astype(float)
        specs["y"].view.over(found)[...] = np.nan
        assert np.isnan(found).all(), "it wrote outside y"
        return y

    def check(self, found, expected, narrowed):
        bound = 2e-3 if narrowed or self.dtype == "f2" or self.precision == "f16" else 1e-5
        bound = 3e-2 if self.format == "q8_0" else bound  # the oracle's cache stays f16
        errors = np.linalg.norm(found - expected, axis=(-2, -1))
        assert (errors <= bound * np.linalg.norm(expected, axis=(-2, -1))).all(), self

    def check_contiguous(self, engine, batch, tokens, length, start=0, value_size=None):
        arrays = {"q": self.gaussian(batch, tokens, self.heads, self.size)}
        for name, size in (("k", self.size), ("v", value_size or self.size)):
            arrays[name] = self.gaussian(batch, length, self.kv_heads, size)
        if self.mask:
            arrays["mask"] = self.random_mask(batch, tokens, self.heads, length)
        found, (q, k, v) = self.run(engine, Contiguous(start), arrays), map(arrays.get, "qkv")
        for i, t in np.ndindex(batch, tokens):
            mask = arrays["mask"][i, t] if self.mask else None
            self.check(found[i, t], self.expected(q[i, t], k[i], v[i], start + t, mask), False)


class Sequences:
    """A cache on a device, beside the keys and values that it ought to hold."""

    def __init__(self, case, engine):
        self.case, self.engine, self.held = case, engine, {}
        self.cache = KvCache(engine, [LayerShape(case.kv_heads, case.size, format=case.format)])

    def attend(self, runs, padding=0, spoil=None, checked=slice(None)):
        """Checks y, unless `spoil` changes the operands."""
        case, tokens = self.case, sum(count for _, _, count in runs) + padding
        shape, table = self.cache.place(runs, tokens)
        (memory, spec), arrays = self.cache.layer(0), {"page_table": table}
        for name, heads in zip("qkv", (case.heads, case.kv_heads, case.kv_heads), strict=True):
            arrays[name] = case.gaussian(tokens, heads, case.size)
            arrays[name][tokens - padding :] = np.nan
        if case.gate:
            arrays["gate"] = case.gaussian(tokens, case.heads, case.size)
        if case.mask:
            arrays["mask"] = case.random_mask(tokens, case.heads, shape.depth)
        if spoil:
            spoil(arrays)
        found = case.run(
            self.engine, Paged(spec, shape.table_spec, shape), arrays, {"cache": memory}
        )
        assert not found[tokens - padding :].any()
        self.last, first = (Paged(spec, shape.table_spec, shape), arrays, {"cache": memory}), 0
        for slot, start, count in () if spoil else runs:
            held = self.held[slot] = self.held.get(slot, [])[:start]
            for i in range(count):
                new = [case.prepared(it, arrays[it][first + i], start + i) for it in "kv"]
                held.append(np.array(new).astype("f2"))
            keys, values = np.array(held, float).swapaxes(0, 1)
            for i in range(count)[checked]:
                q = case.prepared("q", arrays["q"][first + i], start + i)
                mask = arrays["mask"][first + i] if case.mask else None
                expected = case.expected(q, keys, values, start + i, mask)
                if case.gate:
                    expected /= 1 + np.exp(-arrays["gate"][first + i].astype(float))
                case.check(found[first + i], expected, True)
            first += count
        return found

    def again(self):
        """The last pass, as a layer that shares this one's cache runs it."""
        kv, arrays, state = self.last
        kept = {name: array for name, array in arrays.items() if name not in ("k", "v")}
        return self.case.run(self.engine, kv, kept, state)


def random_case(seed, sizes, paged=True):
    rng = np.random.default_rng(seed)

    def one_of(*options):
        return options[rng.integers(len(options))]

    size, kv_heads = one_of(*sizes), one_of(1, 2)
    return Case(
        heads=kv_heads * one_of(1, 2, 3),
        kv_heads=kv_heads,
        size=size,
        causal=one_of(True, True, False),
        window=one_of(None, None, 1, 37, 70),
        mask=one_of(None, None, None, "?", "f4", "f2"),
        scale=one_of(None, None, 0.05),
        softcap=one_of(None, 2.0),
        sinks=one_of(False, True),
        norm=paged and one_of(False, True),
        span=one_of(0, size, size, size // 2, 6) if paged else 0,
        adjacent=one_of(False, True),
        dtype=one_of("f4", "f4", "f2"),
        odd=one_of(False, False, True),
        norm_values=one_of(False, True),
        temperature=paged and one_of(False, True),
        gate=paged and one_of(False, True),
        format=one_of("f16", "f16", "q8_0") if paged else "f16",
        precision=one_of("f32", "f16"),
        seed=seed,
    )
