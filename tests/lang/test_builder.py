"""The builder refuses, while tracing, what a driver would reject or silently get wrong."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from anygemm import lang
from anygemm.lang import Builder, Matrix, MatrixType, Var, f16, f32, f32x2, f32x4, i32, typed, u32

A, B = MatrixType("f16", 16, 8, "a"), MatrixType("f16", 8, 16, "b")
SUM, SMALL_SUM = MatrixType("f32", 16, 16, "sum"), MatrixType("f32", 16, 8, "sum")


def muladd(*types: MatrixType) -> Matrix:
    return lang.muladd(*(Matrix.splat(of, 0) for of in types))


MISTAKES: list[tuple[str, Callable[[Builder], object]]] = [
    ("expected u32, got f32", lambda b: b.invocation + typed(1, f32)),
    ("expected f32x4, got f32x2", lambda b: typed(1, f32x4) * typed(1, f32x2)),
    ("0.5 is no u32", lambda b: b.invocation * 0.5),
    ("`div` does not take i32", lambda b: typed(4, i32) / 2),
    ("`mod` does not take f32", lambda b: typed(4, f32) % 2),
    ("`and` does not take f32", lambda b: typed(4, f32) & 2),
    ("`neg` does not take u32", lambda b: -b.invocation),
    ("`lt` does not take f32x2", lambda b: typed(1, f32x2) < 2),
    ("cannot shift f32", lambda b: typed(1, f32) << 1),
    ("cannot convert f32x2 to f32", lambda b: typed(1, f32x2).to(f32)),
    ("cannot convert bool to u32", lambda b: (b.invocation < 1).to(u32)),
    ("cannot bitcast u32 to f16", lambda b: b.invocation.bitcast(f16)),
    ("cannot bitcast bool to u32", lambda b: (b.invocation < 1).bitcast(u32)),
    ("two or four components", lambda b: lang.vector([b.invocation] * 8)),
    ("have no type", lambda b: lang.select(b.invocation < 1, 1.0, 0.0)),
    ("unknown while tracing", lambda b: bool(b.invocation < 1)),
    ("expected bool, got u32", lambda b: lang.when(b.invocation).__enter__()),
    ("expected u32, got i32", lambda b: b.buffer("x", f32)[typed(0, i32)]),
    ("expected f32, got f16", lambda b: setattr(Var(typed(0, f32)), "value", typed(0, f16))),
    ("`x` is read-only", lambda b: b.buffer("x", f32).view(u32).__setitem__(0, 1)),
    ("`y` is read-only", lambda b: b.buffer("y", f32).store_matrix(Matrix.splat(SUM, 0), 0, 16)),
    ("one element type", lambda b: b.shared("s", f32, 4).view(u32)),
    ("`atomic_or` needs", lambda b: b.shared("s", u32, 4).atomic_or(0, b.lane)),
    ("`atomic_and` needs", lambda b: b.buffer("x", f32, writable=True).atomic_and(0, b.lane)),
    ("cannot multiply .*use='b'.* by", lambda b: muladd(B, A, SUM)),
    ("cannot multiply .* into .*columns=8", lambda b: muladd(A, B, SMALL_SUM)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES, ids=[text for text, _ in MISTAKES])
def test_type_errors(message: str, mistake: Callable[[Builder], object]) -> None:
    with Builder("wrong", 1) as b, pytest.raises(TypeError, match=message):
        mistake(b)


def test_a_missing_component() -> None:
    with Builder("wrong", 1), pytest.raises(IndexError, match="no component 2"):
        typed(0, f32x2)[2]


def test_two_shared_arrays_cannot_be_mistaken_for_one() -> None:
    with Builder("wrong", 1) as b:
        b.shared("tile", f32, 4)
        with pytest.raises(ValueError, match="declared twice"):
            b.shared("tile", f32, 4)


def test_a_program_lists_what_was_declared() -> None:
    with Builder("declarations", 1) as b:
        b.buffer("x", f32)
        b.buffer("y", f32, writable=True).view(u32)
        b.shared("wide", f32x4, 3)
        b.shared("narrow", f16, 5)
        indices = [b.param(name).op.attr for name in "mnm"]
    assert [(slot.name, slot.writable) for slot in b.program.buffers] == [("x", False), ("y", True)]
    assert b.program.shared_bytes == 58
    assert (b.program.params, indices) == (("m", "n"), [0, 1, 0])


def test_identities_are_not_traced() -> None:
    with Builder("identities", 1) as b:
        index = b.invocation
        assert lang.vector([((0 + index * 1) // 1 << 0 | 0).to(u32)]) is index
        assert 0 - index is not index


def test_threads_trace_their_own_programs() -> None:
    both_inside = Barrier(2, timeout=10)

    def trace(barriers: int) -> int:
        with Builder("threaded", 1) as b:
            both_inside.wait()
            for _ in range(barriers):
                lang.barrier()
            both_inside.wait()
        return len(b.program.body)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trace, [2, 3])) == [2, 3]
