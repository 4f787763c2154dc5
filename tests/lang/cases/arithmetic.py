"""Operations on the values of one invocation."""

import operator

import numpy as np

from anygemm import lang
from anygemm.lang import Type, Value, boolean, f16, f16x2, f32, f32x2, f32x4, i32, u32, u32x2, u32x4
from tests.lang.cases.runner import COUNT, DTYPES, Cases, Runner

CASES = Cases()


def _flag(condition: Value) -> Value:
    return lang.select(condition, lang.typed(1, u32), 0)


@CASES.add(u32, i32, u32x4)
def integers_wrap(run: Runner, of: Type) -> None:
    x, y = run.words(2, COUNT, of.width).view(DTYPES[of.kind])
    names = ["add", "sub", "mul", "and_", "or_", "xor"]
    run.map(
        lambda a, b: (
            {name: getattr(operator, name)(a, b) for name in names}
            | {"min": lang.minimum(a, b), "max": lang.maximum(a, b), "constants": 5 - a * -3}
        ),
        [x, y],
        {name: getattr(operator, name)(x, y) for name in names}
        | {"min": np.minimum(x, y), "max": np.maximum(x, y), "constants": 5 + x * 3},
    )


@CASES.add()
def division_is_unsigned(run: Runner) -> None:
    x, y = run.words(COUNT), run.words(COUNT) >> np.arange(COUNT, dtype=np.uint32) % 32 | 1
    run.map(
        lambda a, b: {"div": a // b, "mod": a % b, "by 7": a // 7, "mod 7": a % 7},
        [x, y],
        {"div": x // y, "mod": x % y, "by 7": x // 7, "mod 7": x % 7},
    )


@CASES.add(u32, i32)
def shifts(run: Runner, of: Type) -> None:
    x, counts = run.words(COUNT).view(DTYPES[of.kind]), np.arange(COUNT, dtype=np.uint32) % 32
    by = counts.view(x.dtype)
    run.map(
        lambda a, n: {"left": a << n, "right": a >> n, "top": a >> 31},
        [x, counts],
        {"left": x << by, "right": x >> by, "top": x >> 31},
    )


@CASES.add(f32, f32x4, f16, f16x2)
def exact_floats(run: Runner, of: Type) -> None:
    x, y, z = run.small(of.kind, 3, COUNT, of.width) / 4
    run.map(
        lambda a, b, c: {
            "add": a + b,
            "sub": a - b,
            "mul": a * b,
            "fma": lang.fma(a, b, c),
            "neg": -a,
            "abs": abs(a),
            "min": lang.minimum(a, b),
            "max": lang.maximum(a, b),
            "constants": 1.5 - a * -0.25,
            "splat": a * b[0],
            "select": lang.select(a[0] < b[0], a, c),
        },
        [x, y, z],
        {
            "add": x + y,
            "sub": x - y,
            "mul": x * y,
            "fma": x * y + z,
            "neg": -x,
            "abs": abs(x),
            "min": np.minimum(x, y),
            "max": np.maximum(x, y),
            "constants": 1.5 - x * -0.25,
            "splat": x * y[:, :1],
            "select": np.where(x[:, :1] < y[:, :1], x, z),
        },
    )


@CASES.add(f32, f32x2, f16)
def rounded_floats(run: Runner, of: Type) -> None:
    x, y = run.rng.uniform(0.25, 2, (2, COUNT, of.width)).astype(DTYPES[of.kind])
    run.map(
        lambda a, b: {
            "div": a / b,
            "exp": lang.exp(a),
            "exp2": lang.exp2(a),
            "inverse_sqrt": lang.inverse_sqrt(a),
        },
        [x, y],
        {"div": x / y, "exp": np.exp(x), "exp2": np.exp2(x), "inverse_sqrt": x**-0.5},
        rtol=8 * float(np.finfo(x.dtype).eps),
    )


@CASES.add(u32, i32, f32, f16)
def comparisons(run: Runner, of: Type) -> None:
    x, y = run.small(of.kind, 2, COUNT)
    y[::4] = x[::4]
    if of.is_float:
        x[1] = y[2] = x[3] = y[3] = np.nan
    tests = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
    truth = {name: test(x, y) for name, test in tests.items()} | {"eq": x == y, "ne": x != y}
    run.map(
        lambda a, b: (
            {name: _flag(test(a, b)) for name, test in tests.items()}
            | {"eq": _flag(a.eq(b)), "ne": _flag(a.ne(b))}
        ),
        [x, y],
        {name: flags.astype(np.uint32) for name, flags in truth.items()},
    )


@CASES.add()
def logic(run: Runner) -> None:
    def trace(a: Value, b: Value) -> dict[str, Value]:
        p, q = a.ne(0), b.ne(0)
        results = {"and": p & q, "or": p | q, "xor": p ^ q, "not": p ^ True}
        results["false"] = lang.typed(False, boolean)
        return {name: _flag(result) for name, result in results.items()}

    x, y = run.words(2, COUNT) & 1
    run.map(trace, [x, y], {"and": x & y, "or": x | y, "xor": x ^ y, "not": x ^ 1, "false": x * 0})


@CASES.add(f32, f32x4, f16)
def conversions_with_integers(run: Runner, of: Type) -> None:
    signed, unsigned = Type("i32", of.width), Type("u32", of.width)
    whole = run.small("i32", COUNT, of.width)
    large = abs(whole).astype(np.uint32) << (28 if of.kind == "f32" else 0)
    dtype = DTYPES[of.kind]
    run.map(
        lambda a, b: {"signed": a.to(of), "unsigned": b.to(of)},
        [whole, large],
        {"signed": whole.astype(dtype), "unsigned": large.astype(dtype)},
    )
    quarters = whole.astype(dtype) / 4
    run.map(
        lambda a, b: {"towards zero": a.to(signed), "unsigned": b.to(unsigned).to(signed)},
        [quarters, large.astype(dtype)],
        {"towards zero": quarters.astype(np.int32), "unsigned": large.view(np.int32)},
    )


@CASES.add(needs=("f16",))
def conversions_between_floats(run: Runner) -> None:
    x = run.rng.uniform(1, 6e4, (COUNT, 2)).astype(np.float16)
    wide = x.astype(np.float32)
    run.map(lambda a: {"widen": a.to(f32x2)}, [x], {"widen": wide})
    run.map(lambda a: {"narrow": a.to(f16x2)}, [wide], {"narrow": x})
    # Vulkan lets a conversion round to nearest or towards zero.
    run.map(lambda a: {"round": a.to(f16x2)}, [wide * 1.0003], {"round": x}, rtol=2**-10)


@CASES.add()
def bitcasts(run: Runner) -> None:
    x = run.rng.standard_normal((COUNT, 2), np.float32)
    run.map(lambda a: {"bits": a.bitcast(u32x2)}, [x], {"bits": x.view(np.uint32)})
    run.map(lambda a: {"float": a.bitcast(f32x2)}, [x.view(np.int32)], {"float": x})


@CASES.add(needs=("f16",))
def bitcasts_change_width(run: Runner) -> None:
    x = run.small("f16", COUNT, 4)
    words = x.view(np.uint32)
    run.map(lambda a: {"words": a.bitcast(u32x2)}, [x], {"words": words})
    run.map(lambda a: {"halves": a[1].bitcast(f16x2)}, [words], {"halves": x[:, 2:]})


@CASES.add()
def constants_keep_their_bits(run: Runner) -> None:
    numbers = [0.0, -0.0, 1.0, 0.1, -3e38]
    run.map(
        lambda _: {str(n): lang.typed(n, f32).bitcast(u32) for n in numbers},
        [run.words(COUNT)],
        {str(n): np.full(COUNT, n, np.float32).view(np.uint32) for n in numbers},
    )


@CASES.add()
def vectors(run: Runner) -> None:
    x = run.words(COUNT, 4)
    run.map(
        lambda a: {"reversed": lang.vector(list(a)[::-1]), "constant": lang.typed(9, u32x4)},
        [x],
        {"reversed": x[:, ::-1], "constant": np.full_like(x, 9)},
    )


def _check_packing(run: Runner, halves: np.ndarray, *, f16_subnormals: bool) -> None:
    words, wide = halves.view(np.uint32), halves.astype(np.float32)
    for name, function, source, result in [
        ("unpack", lang.unpack_half, words, wide),
        ("pack", lang.pack_half, wide, words),
    ]:
        run.map(
            lambda a, name=name, function=function: {name: function(a)},
            [source],
            {name: result},
            f16_subnormals=f16_subnormals,
        )


@CASES.add()
def packed_halves(run: Runner) -> None:
    halves = run.rng.uniform(-6e4, 6e4, (COUNT, 2)).astype(np.float16)
    _check_packing(run, halves, f16_subnormals=False)


@CASES.add(needs=("f16", "f16_subnormals"))
def subnormal_halves(run: Runner) -> None:
    halves = run.rng.integers(1, 1024, (COUNT, 2), np.uint16).view(np.float16)
    _check_packing(run, halves, f16_subnormals=True)
    run.map(
        lambda a: {"scaled": a * 1024}, [halves], {"scaled": halves * 1024}, f16_subnormals=True
    )


@CASES.add()
def counting_ones(run: Runner) -> None:
    (x,) = run.words(1, COUNT, 1)
    x[0], x[1] = 0, 0xFFFFFFFF
    ones = np.unpackbits(x.view(np.uint8), axis=1).sum(1, np.uint32)
    run.map(lambda a: {"ones": lang.count_ones(a)}, [x], {"ones": ones})


@CASES.add(needs=("int8_dot",))
def packed_dot_products(run: Runner) -> None:
    x, y = run.words(2, COUNT, 1)
    x[0] = y[0] = 0x80808080
    products = x.view(np.int8).astype(np.int32) * y.view(np.int8)
    run.map(lambda a, b: {"dot": lang.dot4(a, b)}, [x, y], {"dot": products.sum(1, np.int32)})
