"""Priors, and the choices that they let a search visit."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from anygemm import planner
from anygemm.core.ops.matmul import Dense, DenseMatmul, Strided
from anygemm.planner.choose import choice_refusal
from anygemm.planner.families import FAMILIES
from anygemm.planner.family import Family
from anygemm.planner.table import Entry
from anygemm.tuner import priors
from anygemm.tuner.space import Space
from tests.oracle import caps_of, problem_of

TUNED = [it for it in FAMILIES.values() if type(it).bucket is not Family.bucket]
KINDS = {kind.title(): kind for family in TUNED for kind in family.kernels.values()}


def space_of(problem, caps, refuted=False):
    plan = planner.plan(problem, caps)
    default = Entry(plan.kernel, plan.config, plan.splits).choice(problem, caps)
    return Space(problem, caps, priors.load_priors(caps, refuted), default), default


def dense(dtype, side=512):
    rows = Strided(dtype, 0, side, 1)
    return DenseMatmul(side, Dense(side, side, rows), rows, rows, precision=dtype)


def kernels(problem, caps, refuted=False):
    return {choice.kernel.name for choice in space_of(problem, caps, refuted)[0].starts()}


def test_every_field_of_every_kernel_has_values():
    values = priors.load_priors(caps_of("sim:nvidia")).values
    assert values.keys() <= {"any", *KINDS}
    assert all(it == sorted(it) for own in values.values() for it in own.values())
    for title, kind in KINDS.items():
        known = {*values["any"], *values.get(title, ()), "tile", "subgroup_size"}
        assert {field.name for field in fields(kind)} <= known, f"add {title} to priors.json"


def test_every_prior_names_a_kernel_its_fields_and_a_reason():
    data = json.loads(Path(priors.__file__).with_name("priors.json").read_text())
    for own in data["architectures"].values():
        for prior in (priors.Prior(**item) for item in own["starts"] + own["denied"]):
            assert prior.reason
            assert prior.config.keys() <= {field.name for field in fields(KINDS[prior.kernel])}


def test_the_deny_list_holds_only_where_it_was_measured():
    caps = caps_of("sim:nvidia")

    def tried(m, caps=caps, refuted=False, **more):
        return kernels(problem_of(m, "Q4_K", 4096, 4096, caps, **more), caps, refuted)

    denied = {"staged", "packed", "packed_f16", "matvec"}
    assert tried(16, refuted=True) - tried(16) == denied
    assert "matvec" in tried(4)
    assert tried(16, precision="f32") == {"packed", "matvec"}
    assert denied <= tried(16, caps_of("sim:ampere"))
    assert tried(16, precision="int8") - tried(16) == {
        "one_pass_int8",
        "matvec_int8",
        "packed_int8",
    }
    assert kernels(dense("f32"), caps, True) - kernels(dense("f32"), caps) == {"subgroup16"}


def test_blocks_that_suit_an_odd_m_are_near():
    caps = caps_of("sim:nvidia")
    space, _ = space_of(problem_of(129, "Q4_K", 4096, 14336, caps), caps)
    start = next(it for it in space.starts() if it.kernel.block_m == 72)
    blocks = {choice.kernel.block_m for choice in space.neighbours(start)}
    assert {48, 136} <= blocks
    assert 80 not in blocks  # as many passes as 72, and more waste


@pytest.mark.parametrize("profile", ["nvidia", "rdna3", "arc", "apple", "minimal"])
def test_no_choice_breaks_a_limit(profile):
    caps = caps_of(f"sim:{profile}")
    stored = [problem_of(m, "IQ2_S", 4096, 4096, caps, precision="int8") for m in (1, 24, 512)]
    for problem in (*stored, dense("f32"), dense("f16")):
        space, default = space_of(problem, caps, refuted=True)
        near = [it for start in (default, *space.starts()[:8]) for it in space.neighbours(start)]
        assert near
        assert not any(choice_refusal(choice, problem, caps) for choice in near)
