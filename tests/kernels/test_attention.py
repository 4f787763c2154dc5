"""Every attention kernel against float64, on every kind of device."""

from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.errors import ArgumentError
from anygemm.kernels.attention.group import AttendGroup
from anygemm.kernels.attention.packed import AttendPacked
from anygemm.kernels.attention.plain import Attend
from anygemm.kernels.attention.prompt import AttendPrompt, PromptKernel
from anygemm.kernels.attention.staged import AttendStaged
from anygemm.kernels.attention.step import AttendStep
from anygemm.planner import attention
from anygemm.planner.choose import plan, plan_choice
from anygemm.planner.family import Choice
from anygemm.planner.table import Table
from anygemm.runtime import verification
from anygemm.runtime.internals import engine_of
from tests.attention_oracle import Case, Sequences, random_case
from tests.oracle import simulated

pytestmark = pytest.mark.filterwarnings("error")  # a kernel that is set aside warns
DEVICES = ["sim:minimal", "small nvidia", "sim:rdna3", "sim:apple", "sim:xe2", "vulkan", "webgpu"]


def engine(name):
    if name == "small nvidia":  # a few tokens fill it, so that they get a long prompt's kernel
        return engine_of(simulated("nvidia", multiprocessors=1))
    return engine_of(ag.device(name))


def converse(case, on):
    """Prompts, a chunk beside single tokens, a step, and a step after going back."""
    sequences, some = Sequences(case, on), slice(None, None, -5)
    sequences.attend([(3, 0, 131), (0, 0, 2), (1, 0, 63)], padding=3, checked=some)
    sequences.attend([(0, 2, 1), (3, 131, 19), (1, 63, 1), (5, 0, 1)], checked=some)
    sequences.attend([(1, 64, 1), (3, 150, 1), (7, 0, 1)], padding=1)
    sequences.attend([(3, 127, 1), (1, 65, 1), (7, 1, 1), (0, 3, 1)])
    return [it.kernel for it in case.plans]


@pytest.mark.parametrize("seed", range(len(DEVICES)))
def test_random_passes_over_a_cache(seed):
    converse(random_case(seed, (8, 24, 32, 48)), engine(DEVICES[seed % len(DEVICES)]))


@pytest.mark.parametrize("seed", range(2 * len(DEVICES)))
def test_random_contiguous_operands(seed):
    case = random_case(seed, (1, 10, 16, 32, 76), paged=False)
    shape = [(2, 19, 150, 131), (1, 5, 3, 0), (3, 1, 300, 299)][seed % 3]
    case.check_contiguous(engine(DEVICES[seed % len(DEVICES)]), *shape, [None, 7][seed % 4 == 3])


@pytest.mark.parametrize("name", ["sim:minimal", "small nvidia"])
def test_every_option_at_once_on_unaligned_operands(name):
    options = {"window": 70, "mask": "f4", "softcap": 3.0, "sinks": True, "odd": True}
    converse(Case(2, 1, 16, norm=True, span=12, **options), engine(name))
    Case(2, 1, 16, **options).check_contiguous(engine(name), 2, 3, 90, 80)


@pytest.mark.parametrize("name", ["sim:minimal", "sim:nvidia"])
@pytest.mark.parametrize("size", [136, 256, 512])
def test_large_heads(name, size):
    sequences = Sequences(Case(2, 1, size, norm=True, span=64), engine(name))
    sequences.attend([(0, 0, 17)])
    sequences.attend([(0, 17, 1)])


@pytest.mark.parametrize("name", ["sim:minimal", "sim:nvidia"])
@pytest.mark.parametrize("format", ["f16", "q8_0"])
def test_a_layer_may_read_a_cache_and_append_nothing(name, format):
    options = {"norm": True, "norm_values": True, "gate": True, "temperature": True}
    case = Case(4, 1, 96, window=40, span=32, format=format, **options)
    sequences = Sequences(case, engine(name))
    for runs in ([(0, 0, 70), (1, 0, 1)], [(0, 70, 3)], [(0, 73, 1), (1, 1, 1)]):
        appending = sequences.attend(runs, checked=slice(None, None, -9))
        case.check(sequences.again(), appending, True)
        assert "cache" not in case.plans[-1].problem.outputs


@pytest.mark.parametrize(
    ("name", "size", "precision", "kernel"),
    [
        ("small nvidia", 32, "f16", "attend_prompt"),
        ("sim:nvidia", 32, "f32", "attend_packed"),
        ("sim:nvidia", 150, "f16", "attend_staged"),
        ("sim:rdna3", 40, "f16", "attend_staged"),
        ("sim:rdna4", 80, "f16", "attend_staged"),
        ("sim:xe2", 72, "f16", "attend_staged"),
        ("sim:minimal", 21, "f16", "attend_packed"),
    ],
)
def test_unaligned_f32_with_a_mask_takes_blocks_of_tokens(name, size, precision, kernel):
    case = Case(3, 1, size, mask="f4", sinks=True, odd=True, precision=precision)
    tokens = 65 if precision == "f32" else 23
    case.check_contiguous(engine(name), 2, tokens, 70, 70 - tokens)
    assert case.plans[0].kernel == kernel


@pytest.mark.parametrize("name", ["small nvidia", "sim:rdna3", "sim:minimal"])
def test_whole_texts_of_unequal_lengths_in_one_pass(name):
    sequences = Sequences(Case(2, 2, 32, causal=False), engine(name))
    sequences.attend([(0, 0, 5), (1, 0, 70), (2, 0, 1), (3, 0, 18)], 2, checked=slice(0, None, 4))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("vulkan", lambda caps: AttendStaged(caps.tiles[0], caps.subgroup_size, 1, 2, 16)),
        ("webgpu", lambda _: AttendPacked(8, 2, 1, 4, 4)),
        ("webgpu", lambda _: AttendStep(4, 4, 1, 2, 1)),
    ],
)
def test_real_drivers_run_the_kernels_that_gpus_get(name, make, monkeypatch):
    monkeypatch.setattr(attention, "step_lanes", lambda _: 4)  # lavapipe's are larger
    on = engine(name)
    case = Case(2, 1, 16, choose=lambda _: Choice(make(on.caps)))
    sequences = Sequences(case, on)
    sequences.attend([(0, 0, 21)])
    if isinstance(make(on.caps), AttendStep):
        sequences.attend([(0, 21, 1)])


def test_a_step_is_one_dispatch_and_a_prompt_two():
    case = Case(8, 2, 128, norm=True, span=128)
    assert converse(case, engine("small nvidia")) == ["attend_prompt"] * 2 + ["attend_step"] * 2
    assert [len(case.plans[i].dispatches) for i in (0, 2, 3)] == [2, 1, 1]


@pytest.mark.parametrize(
    ("size", "fields", "splits", "options"),
    [
        (128, (4, 3), 1, {"norm": True, "span": 64, "gate": True}),
        (64, (2, 2), 2, {"window": 20, "format": "q8_0", "sinks": True, "softcap": 3.0}),
    ],
)
def test_drafts_are_appended_by_the_kernel_that_attends(size, fields, splits, options):
    on = engine("sim:nvidia")
    choice = Choice(AttendGroup(on.caps.tiles[1], *fields), splits)
    case = Case(3, 1, size, choose=lambda _: choice, **options)
    sequences = Sequences(case, on)
    sequences.attend([(0, 0, 60)], checked=slice(None, None, -19))
    sequences.attend([(0, 60, 9), (1, 0, 1)], padding=2)
    sequences.attend([(0, 69, 1), (1, 1, 1)], padding=1)
    assert [it.dispatches[0].shader.name for it in case.plans] == ["append", *["attend_group"] * 2]
    assert splits == 1 or verification.fault(on, case.plans[1]) is None


def test_a_deep_pass_is_split_by_default():
    case = Case(4, 1, 32, sinks=True)
    sequences = Sequences(case, engine("sim:nvidia"))
    sequences.attend([(0, 0, 600)], checked=slice(None, None, -97))
    sequences.attend([(0, 600, 16), (1, 0, 1)], padding=2)
    sequences.attend([(0, 616, 1), (1, 1, 1)], padding=6)
    assert all(it.splits > 1 for it in case.plans)


@pytest.mark.parametrize(
    ("prompt", "step", "splits"),
    [
        ((4, 32), (4, 4, 2, 2), 2),
        ((2, 128), (1, 2, 8, 1), 1),
        ((8, 16), (16, 1, 1, 2), 4),
    ],
)
def test_other_configs(prompt, step, splits):
    on = engine("sim:nvidia")
    configs = AttendStep(32, *step), AttendPrompt(on.caps.tiles[0], 32, *prompt)
    case = Case(6, 2, 32, window=100, sinks=True, scale=1.0, norm=True, span=32)
    case.vectors["q_norm"] /= 6
    case.choose = lambda op: Choice(configs[op.kv.shape.chunks > 0], splits)
    converse(case, on)
    halves = Case(dtype="f2", mask="?", choose=lambda _: Choice(configs[1], splits))
    halves.check_contiguous(on, 2, 35, 140, 100)


@pytest.mark.parametrize("name", ["sim:minimal", "sim:nvidia", "small nvidia", "vulkan", "webgpu"])
@pytest.mark.parametrize("count", [1, 17])
def test_what_f16_cannot_hold_gives_nan(name, count):
    for operand in "qkv":

        def spoil(arrays, operand=operand):
            arrays["q"][..., 0] = arrays["k"][..., 0] = 1
            arrays[operand][-1, :, 0] = -7e4  # an infinite score would have no weight

        sequences = Sequences(Case(2, 1, 16), engine(name))
        assert np.isnan(sequences.attend([(0, 0, count)], spoil=spoil)[-1, :, 0]).all()


@pytest.mark.parametrize("name", ["minimal", "nvidia"])
def test_work_is_cut_to_the_watchdog_the_grid_and_the_bindings(name, monkeypatch):
    monkeypatch.setattr(attention, "submission_work", lambda _: 1 << 21)
    case = Case(8, 2, 32)
    converse(case, engine_of(simulated(name)))
    main = [it for it in case.plans[0].dispatches if it.shader.name == case.plans[0].kernel]
    assert len(main) >= case.plans[0].problem.work >> 21 > 1
    small = engine_of(simulated(name, max_binding_bytes=25 << 10, max_grid=40))
    case = Case(2, 1, 16, mask="f4", dtype="f2")
    case.check_contiguous(small, 3, 70, 90, 20)


def test_a_miniature_has_the_same_shader_and_its_check_can_fail(monkeypatch):
    on, case = engine("small nvidia"), Case(norm=True, span=16, sinks=True, mask="?", window=90)
    converse(case, on)
    halves = Case(dtype="f2", softcap=5.0)
    halves.check_contiguous(on, 1, 17, 17)
    for big in (case.plans[1], case.plans[2], halves.plans[0]):
        small = big.problem.miniature(big.chosen)
        twin = plan_choice(small, on.caps, Choice(big.chosen, big.splits), "", {})
        assert (
            len(
                {
                    it.shader
                    for it in big.dispatches + twin.dispatches
                    if it.shader.name == big.kernel
                }
            )
            == 1
        )
        assert verification.fault(on, big) is None
    program = PromptKernel.program
    monkeypatch.setattr(
        PromptKernel,
        "program",
        lambda it: program(replace(it, form=replace(it.form, causal=False))),
    )
    assert "wrong" in verification.fault(engine("small nvidia"), halves.plans[0])


def test_a_table_or_a_verdict_changes_the_plan():
    on, case = engine("small nvidia"), Case()
    Sequences(case, on).attend([(0, 0, 17)])
    op = case.plans[0].problem
    tuned = plan(op, on.caps, Table.of([(op, Choice(Attend(2), 2))]))
    assert (tuned.kernel, tuned.config, tuned.splits) == ("attend", {"block": 2, "loads": 64}, 2)
    aside = plan(op, replace(on.caps, set_aside=(("attend_prompt", "it crashed"),)))
    assert aside.kernel == "attend_staged"
    assert "it crashed" in str(aside)


@pytest.mark.parametrize(
    ("case", "words"),
    [(Case(3, 2), "cannot take"), (Case(size=520), "up to 512"), (Case(norm=True), "appends")],
)
def test_what_it_cannot_take_is_refused(case, words):
    with pytest.raises(ArgumentError, match=words):
        case.check_contiguous(engine("sim:minimal"), 1, 1, 1)
