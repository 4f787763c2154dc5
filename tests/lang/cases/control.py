"""Loops, branches and variables, where invocations part ways."""

import numpy as np
from numpy.testing import assert_array_equal

from anygemm.lang import Builder, Value, Var, f32x2, loop, typed, u32, vector, when
from tests.lang.cases.runner import COUNT, Cases, Runner

CASES = Cases()


@CASES.add()
def each_invocation_has_its_own_bounds(run: Runner) -> None:
    def trace(start: Value, stop: Value, step: Value) -> dict[str, Value]:
        total = Var(typed(0, u32))
        with loop(start, stop, step) as i:
            total.value += i
        return {"total": total.value}

    bounds = run.rng.integers(1, 12, (3, COUNT), np.uint32)
    bounds[:2, ::2] += 0x7FFFFFFA  # across the sign bit
    totals = [sum(range(*row)) % 2**32 for row in bounds.T.tolist()]
    run.map(trace, list(bounds), {"total": np.array(totals, np.uint32)})


@CASES.add()
def nested_and_divergent(run: Runner) -> None:
    def trace(n: Value) -> dict[str, Value]:
        total = Var(n)
        with loop(0, n % 7) as i:
            inner = Var(i)  # starts afresh on every pass
            with when(((n + i) % 3).ne(0)):
                with loop(i, 6, 2) as j, when(j.ne(n % 5)):
                    inner.value = inner.value * 3 + j
                total.value += 1
            total.value = total.value * 5 + inner.value
        return {"total": total.value}

    def reference(n: int) -> int:
        total = n
        for i in range(n % 7):
            inner = i
            if (n + i) % 3:
                for j in range(i, 6, 2):
                    if j != n % 5:
                        inner = inner * 3 + j
                total += 1
            total = total * 5 + inner
        return total

    totals = np.array([reference(n) for n in range(COUNT)], np.uint32)
    run.map(trace, [np.arange(COUNT, dtype=np.uint32)], {"total": totals})


@CASES.add()
def a_value_read_from_a_variable_stays_as_it_was(run: Runner) -> None:
    def trace(pair: Value) -> dict[str, Value]:
        variable = Var(pair)
        before = variable.value
        with when(pair[0] < pair[1]):
            variable.value = vector([pair[1], pair[0]])
        with loop(0, 3):
            pass
        return {"before": before, "after": variable.value, "zero": Var(typed(0, f32x2)).value}

    x = run.small("f32", COUNT, 2)
    run.map(trace, [x], {"before": x, "after": -np.sort(-x), "zero": x * 0})


@CASES.add()
def idle_invocations_touch_no_memory(run: Runner) -> None:
    with Builder("guarded", COUNT) as b:
        data, count = b.buffer("data", u32, writable=True), b.param("count")
        with when(b.invocation < count):
            data[b.invocation] = data[b.invocation] + 1
        with loop(b.invocation, count, COUNT) as i:
            data[i] = data[i] * 2
    got = run.words(12)
    want = np.concatenate([(got[:9] + 1) * 2, got[9:]])
    run(b, got, params=[9])
    assert_array_equal(got, want)
