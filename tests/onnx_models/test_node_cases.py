"""ONNX's own cases, for every operator and type that loads."""

import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from anygemm.core.errors import UnsupportedModelError
from anygemm.onnx import InferenceSession
from anygemm.onnx.loading import load
from anygemm.onnx.operators import OPERATORS

EXCLUDED = (
    r"training_dropout",  # an input asks for training, so it is refused at the run
    r"logsoftmax_small_log_probability.*expanded",  # log(1 + 3e-8), written out in f32, is 0
    r"attention_4d_causal_fp16_expanded",  # a fused chain rounds once, not after every node
)


@cache
def cases():
    """Those made only of our operators, by operator; "expanded" has those of several nodes."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    found = {}
    for case in everything:
        used = [node.op_type for node in case.model.graph.node]
        if set(used) <= set(OPERATORS):
            found.setdefault(used[0] if len(used) == 1 else "expanded", []).append(case)
    return found


def loads(case):
    try:
        load(case.model.SerializeToString())
    except UnsupportedModelError:
        return False
    return True


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, device):
    session = InferenceSession(case.model.SerializeToString(), device)
    for inputs, outputs in case.data_sets:
        feeds = {it.name: as_array(x) for it, x in zip(case.model.graph.input, inputs, strict=True)}
        for got, wanted in zip(session.run(None, feeds), map(as_array, outputs), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), case.name
            np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name)


def check_all(group, device):
    chosen = [it for it in cases()[group] if not re.search("|".join(EXCLUDED), it.name)]
    claimed = [case for case in chosen if loads(case)]
    for case in claimed:
        check(case, device)
    return len(claimed)


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
@pytest.mark.parametrize("operator", [it for it in OPERATORS if onnx.defs.has(it)])
def test_an_operator_passes_its_cases(operator, device):
    assert check_all(operator, device)


def test_the_functions_that_expand_to_our_operators_pass():
    assert check_all("expanded", "sim:minimal") >= 364


@pytest.mark.parametrize("operator", ["MatMul", "Gemm", "Conv"])
def test_no_case_of_a_product_is_left_out(operator):
    assert all(map(loads, cases()[operator]))


def test_the_page_lists_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert not {it.split(".")[-1] for it in OPERATORS} - set(re.findall(r"\w+", page))
