"""When an operator can become part of the step that writes its input."""

from collections.abc import Sequence

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.op import F16, F32, I32, DType, Shape
from anygemm.core.terms import Call, Number, Read, Term, parts, sources
from anygemm.core.views import View
from anygemm.kernels.matmul.parts.output import ACTIVATIONS
from anygemm.onnx.graph import TYPES, Node
from anygemm.onnx.steps import MatmulStep, ProductStep, RowsStep, Step
from anygemm.onnx.values import Lazy, Placed, with_views
from anygemm.ops import fused
from anygemm.planner.elementwise import most_inputs

_MOST_PARTS_AFTER_ROWS = 16
_SCALE_RANGE = 2.0**-20, 2.0**20  # a few of these multiplied stay far inside f32
_JUMPING = (
    *("Floor", "Ceil", "Cast", "CastLike"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_FORGIVING = ("Softmax", "LogSoftmax", "Shape", "Size")  # inexact anyway, or blind to values


def join(
    function: str, arguments: Sequence[Lazy], shape: Shape, dtype: DType, caps: Caps
) -> Step | None:
    """The step that has taken on a function of its result, if one can."""
    for at, own in enumerate(arguments):
        step = own.producer
        if step is None or own.shape != shape or own.dtype != dtype:
            continue
        others = [*arguments[:at], *arguments[at + 1 :]]
        if any(other is own for other in others):
            continue
        if isinstance(step, RowsStep):
            joined = _after_rows(step, function, arguments, at, caps)
        else:
            joined = isinstance(step, ProductStep) and (
                _activate(step, function)
                or (function == "add" and _add(step, others[0], caps))
                or (function == "multiply" and _scale(step, scale_of(others[0].term), 1))
                or (function == "divide" and not at and _scale(step, scale_of(others[0].term), -1))
            )
        if joined:
            own.producer = None
            return step
    return None


def exact_dividends(nodes: Sequence[Node]) -> set[str]:
    """The values whose Div must stay a division, since a rounding or a comparison follows.

    As an alpha it would multiply, and 41 × (1 / 41) falls short of 1.
    """
    exact: set[str] = set()
    for node in reversed(nodes):
        jumps = node.operator in _JUMPING and TYPES.get(node.get("to"), I32) not in (F32, F16)
        if jumps or (node.operator not in _FORGIVING and exact.intersection(node.outputs)):
            exact.update(filter(None, node.inputs))
    return {it.inputs[0] for it in nodes if it.operator == "Div" and it.outputs[0] in exact}


def scale_of(term: Term) -> float | None:
    """The number, if the term is one that a product's alpha can take."""
    if not isinstance(term, Number):
        return None
    number = float(np.uint32(term.bits).view(np.float32))
    return number if _SCALE_RANGE[0] <= abs(number) <= _SCALE_RANGE[1] else None


def lay_out_for(value: Lazy, axes: Sequence[int]) -> Placed | None:
    """Have a product write so that a transpose of its result is contiguous.

    That saves the copy which attention needs to put its heads side by side again.
    """
    step = value.producer
    if not isinstance(step, MatmulStep) or not axes or axes[-1] != value.ndim - 1:
        return None
    laid = View.contiguous(tuple(value.shape[axis] for axis in axes))
    step.out = step.out.viewed(laid.permuted(*(axes.index(axis) for axis in range(len(axes)))))
    value.term, value.producer = Read(step.out), None
    return step.out.viewed(laid)


def _after_rows(
    step: RowsStep, function: str, arguments: Sequence[Lazy], at: int, caps: Caps
) -> bool:
    shape = arguments[at].shape
    terms = [with_views(it.term, lambda view: view.broadcast(shape)) for it in arguments]
    after = Call(function, (*terms[:at], step.after, *terms[at + 1 :]))
    operands = len(sources(step.before, after)) - 1  # the row's own result is in no buffer
    if operands > most_inputs(caps) or len(list(parts(after))) > _MOST_PARTS_AFTER_ROWS:
        return False
    step.after = after
    return True


def _activate(step: ProductStep, function: str) -> bool:
    if function not in ACTIVATIONS or step.activation:
        return False
    step.activation, step.residual_first = function, bool(step.residual)
    return True


def _scale(step: ProductStep, number: float | None, power: int) -> bool:
    if not isinstance(step, MatmulStep) or number is None or step.activation or step.residual:
        return False
    alpha, beta = step.alpha * number**power, step.beta * number**power
    if not _SCALE_RANGE[0] <= abs(alpha) <= _SCALE_RANGE[1]:
        return False
    step.alpha, step.beta = alpha, beta
    return True


def _add(step: ProductStep, other: Lazy, caps: Caps) -> bool:
    addend = other.placed
    if addend is None or step.residual:
        return False
    whole = other.shape == step.out.view.shape
    has_room = not step.bias and not step.activation
    if isinstance(step, MatmulStep) and has_room and addend.storage.constant is not None:
        step.bias, step.beta = addend, 1.0
    elif whole and addend.storage.dtype == step.out.storage.dtype and fused.takes_residual(caps):
        step.residual = addend
    else:
        return False
    return True
