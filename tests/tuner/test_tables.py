"""What the planner makes of a table."""

import pytest

from anygemm import planner
from anygemm.core.ops.matmul import Strided
from anygemm.formats import FORMATS
from anygemm.planner.devices.families import gpu_family
from anygemm.planner.storage import plan_storage
from anygemm.planner.table import Entry, Shape, Table, bucket_of
from tests.oracle import caps_of, problem_of

DIRECT = {"block_m": 72, "block_n": 256, "tile": "16x8x16", "subgroup_size": 32, "subgroups": 8}
TUNED = Entry("direct", DIRECT, 4)


@pytest.fixture
def caps():
    return caps_of("sim:nvidia")


def problem(caps, m=129, n=4096, k=14336, format="Q4_K", **more):
    return problem_of(m, format, n, k, caps, **more)


def test_an_entry_decides_and_the_plan_says_so(caps):
    plan = planner.plan(problem(caps, 130), caps, Table({bucket_of(problem(caps)): TUNED}))
    assert (plan.kernel, plan.config["block_m"], plan.splits) == ("direct", 72, 4)
    assert "from your tuning table" in str(plan)
    assert "few_rows" in plan.passed_over


def test_a_bucket_holds_only_near_problems(caps):
    others = [
        *(problem(caps, m) for m in (1, 2, 3, 8, 9, 128, 129, 137, 256)),
        problem(caps, n=4352),
        problem(caps, k=4096),
        problem(caps, format="Q6_K"),
        problem(caps, layout="rows"),
        problem(caps, precision="int8"),
        problem(caps)._replace(x=Strided("f16", 0, 14336, 1)),
        problem(caps)._replace(x=Strided("f32", 1, 14336, 1)),
        problem(caps)._replace(x=Strided("f32", 0, 1, 132)),
    ]
    assert len(set(map(bucket_of, others))) == len(others)


@pytest.mark.parametrize(
    "entry",
    [
        Entry("gone", DIRECT),
        Entry("direct", {}),
        Entry("direct", DIRECT, 0),
        Entry("packed_int8", {"block_m": 32, "block_n": 128, "tokens": 8}),
        *(
            Entry("direct", DIRECT | change)
            for change in (
                {"block_m": 0},
                {"block_m": 4096},
                {"block_m": "72"},
                {"block_n": -256},
                {"subgroups": 0},
                {"tile": "8x8x8"},
                {"tile": 16},
                {"colour": 1},
            )
        ),
    ],
)
def test_an_entry_that_cannot_run_gives_way_to_the_rules(caps, entry):
    plan = planner.plan(problem(caps), caps, Table({bucket_of(problem(caps)): entry}))
    assert plan.dispatches == planner.plan(problem(caps), caps).dispatches
    assert "cannot run" in plan.passed_over["your tuning table"]


def test_no_entry_loosens_the_precision(caps):
    exact = problem(caps, precision="f32")
    assert planner.plan(exact, caps, Table({bucket_of(exact): TUNED})).kernel == "packed"


def test_a_forced_kernel_is_honoured(caps):
    table = Table({bucket_of(problem(caps)): TUNED})
    assert planner.plan(problem(caps, kernel="packed"), caps, table).kernel == "packed"
    assert planner.plan(problem(caps, kernel="direct"), caps, table).config["block_m"] == 72


def test_the_users_entry_comes_before_the_shipped_one(caps):
    bucket = bucket_of(problem(caps))
    shipped = Table({bucket: TUNED._replace(splits=2)}, title="the shipped table")
    for own, splits, title in ((TUNED, 4, "your"), (Entry("gone", {}), 2, "shipped")):
        plan = planner.plan(problem(caps), caps, Table({bucket: own}, below=shipped))
        assert plan.splits == splits
        assert title in plan.reason


def test_a_tuned_layout_is_only_a_default(caps):
    def layout(tuned, asked=None, n=64):
        table = Table(below=Table(layouts={Shape("Q4_K", 64, 256): tuned}))
        return plan_storage(FORMATS["Q4_K"], n, 256, asked, caps, table).layout

    assert layout("k_major") == "k_major"
    assert layout("k_major", asked="rows") == "rows"
    assert layout("k_major", n=128) == layout("gone") == "fragment"


def test_hopper_is_known_by_name():
    for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA H800", "NVIDIA GH200 480GB"):
        assert gpu_family("nvidia", name).name == "hopper"
    assert "hopper" not in (gpu_family("nvidia", "A100").name, gpu_family("amd", "H100").name)


@pytest.mark.parametrize("field", [{"early": 2}, {"ahead": 9}, {"subgroups": 0}, {"block_m": 0}])
def test_an_entry_with_a_value_out_of_range_is_passed_over(caps, field):
    table = Table({bucket_of(problem(caps)): Entry("direct", DIRECT | field)})
    plan = planner.plan(problem(caps), caps, table)
    ((name, value),) = field.items()
    assert f"takes no {name} of {value}" in plan.passed_over[table.title]


@pytest.mark.parametrize("value", [0, 1])
def test_an_entry_that_names_a_retired_field_still_serves(caps, value):
    table = Table({bucket_of(problem(caps)): Entry("direct", DIRECT | {"decodes_first": value})})
    plan = planner.plan(problem(caps), caps, table)
    assert plan.config["block_m"] == 72 and table.title in plan.reason
