"""ONNX's own cases: each is right, or is refused."""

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

PRODUCTS, MOST_COMPILED = ("MatMul", "Gemm", "Conv"), 3
NO_CASES = {"Einsum", *(it for it in OPERATORS if it.startswith("Random"))}  # of our types
EXCLUDED = (
    r"training_dropout",  # an input asks for training, so it is refused at the run
    r"convtranspose_3d",  # with no kernel_shape, so it too is refused at the run
    r"bernoulli_seed",  # it expects NumPy's random numbers
    r"logsoftmax_small_log_probability_float32.*expanded(_ver18)?$",  # log(1 + 3e-8) is 0 in f32
    r"attention_4d_causal_fp16_expanded",  # a fused chain rounds once, not after every node
)


@cache
def cases():
    """By operator; "others" has those of several nodes, or of an operator not in the table."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    found = {}
    for case in everything:
        used = [node.op_type for node in case.model.graph.node]
        is_own = len(used) == 1 and used[0] in OPERATORS
        found.setdefault(used[0] if is_own else "others", []).append(case)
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


@cache
def claimed(group):
    return [it for it in cases()[group] if not re.search("|".join(EXCLUDED), it.name) and loads(it)]


@pytest.mark.parametrize("device", ["sim:minimal", "vulkan"])
@pytest.mark.parametrize("operator", sorted(filter(onnx.defs.has, OPERATORS.keys() - NO_CASES)))
def test_an_operator_passes_its_cases(operator, device):
    chosen = claimed(operator)
    assert chosen
    if device == "vulkan" and operator not in PRODUCTS:  # which is slow to compile
        chosen = chosen[:: -(-len(chosen) // MOST_COMPILED)]
    for case in chosen:
        check(case, device)


def test_the_other_cases_that_load_pass():
    for case in claimed("others"):
        check(case, "sim:minimal")


def test_most_of_all_cases_load():
    assert sum(map(len, map(claimed, cases()))) >= 1527


@pytest.mark.parametrize("operator", PRODUCTS)
def test_no_case_of_a_product_is_left_out(operator):
    assert all(map(loads, cases()[operator]))


def test_the_page_lists_every_operator():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text(encoding="utf-8")
    assert not {it.split(".")[-1] for it in OPERATORS} - set(re.findall(r"\w+", page))
