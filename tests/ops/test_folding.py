"""How a product's axes become M, N, batch axes and a loop on the host."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.ops.matmul import MOST_BATCH_AXES
from tests.dense_oracle import assert_product, ones
from tests.oracle import gaussian

DEVICE = "sim:minimal"


@pytest.fixture
def problems(monkeypatch):
    """Takes the problems that would have run."""
    seen = []
    engine = ag.device(DEVICE)._engine()
    monkeypatch.setattr(engine, "run", lambda problem, _: seen.append(problem))
    return seen


def sizes(problem):
    return problem.m, problem.w.n, sorted(axis.size for axis in problem.batch)


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        ((2, 3, 5, 8), (8, 20), (30, 20, [])),
        ((7, 1, 8), (8, 20), (7, 20, [])),
        ((2, 3, 4, 5, 8), (2, 3, 4, 8, 20), (5, 20, [24])),
        ((1, 1, 5, 8), (1, 8, 20), (5, 20, [])),
        ((10, 23, 14), (16, 1, 14, 20), (230, 20, [16])),
        ((2, 4, 5, 8), (2, 1, 8, 20), (20, 20, [2])),
        ((8,), (30, 8, 1), (1, 30, [])),
        ((16, 8), (8, 15), (15, 16, [])),
        ((15, 8), (8, 3), (15, 3, [])),
        ((4, 50, 8), (8,), (1, 200, [])),
    ],
    ids=str,
)
def test_one_problem_with_few_axes(problems, a, b, wanted):
    ag.matmul(ones(*a), ones(*b), device=DEVICE)
    assert [sizes(problem) for problem in problems] == [wanted]


def test_roles_swap_for_a_transposed_result_unless_n_would_be_tiny(problems):
    for m in (20, 3):
        ag.matmul(ones(m, 8), ones(8, 30), out=ag.asarray(ones(30, m), DEVICE).mT)
    assert [(*sizes(problem), problem.y.column_stride) for problem in problems] == [
        (30, 20, [], 1),
        (3, 30, [], 3),
    ]


def test_an_addend_that_does_not_fold_keeps_its_axis(problems):
    ag.gemm(ones(3, 20, 8), ones(8, 20), ones(20, 1), device=DEVICE)
    assert [sizes(problem) for problem in problems] == [(20, 20, [3])]


def test_the_host_loops_over_the_smallest_axes(problems):
    batch = [3, 2, *range(4, 3 + MOST_BATCH_AXES)]
    a = ones(*batch, 4, 4)
    scrambled = ones(*batch[::-1], 4, 4).transpose(*range(len(batch))[::-1], -2, -1)
    ag.matmul(a, scrambled, device=DEVICE)
    assert [sizes(problem) for problem in problems] == [(4, 4, [3, *batch[2:]])] * 2


def test_the_loop_reaches_every_operand():
    a, b, c = (
        gaussian(2, 1, 3, 1, 2, 4, 5),
        gaussian(2, 1, 2, 2, 5, 3),
        gaussian(2, 1, 3, 1, 1, 1, 3),
    )
    assert_product(ag.gemm(a, b, c, device=DEVICE), a, b, c=c)


@pytest.mark.parametrize(("a", "b"), [((0, 4), (4, 3)), ((2, 4), (4, 0)), ((2, 4), (0, 4, 3))])
def test_an_empty_result_is_no_problem(problems, a, b):
    y = ag.matmul(ones(*a), ones(*b), device=DEVICE)
    np.testing.assert_array_equal(y, ones(*a) @ ones(*b), strict=True)
    assert not problems
