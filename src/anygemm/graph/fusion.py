"""Merging steps, before any is planned.

A merged step is a new one. The steps that it replaces stay for any other reader, and `live` drops
them if there is none, so no merge can change a value.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from anygemm.core.caps import Caps
from anygemm.core.functions import ACTIVATIONS
from anygemm.core.op import F16, F32, DType, Shape
from anygemm.core.ops.elementwise import RESULT
from anygemm.core.ops.matmul import Glu, PostNorm, RmsNorm
from anygemm.core.terms import Call, Number, Read, Term, parts, sources
from anygemm.core.views import View
from anygemm.graph.steps import Joining, LinearStep, MatmulStep, ProductStep, RowsStep, as_matrix
from anygemm.graph.values import Lazy, Placed, Step, Storage, fits_f16, with_views
from anygemm.planner.devices import builds_fragments
from anygemm.planner.elementwise import most_inputs

_MOST_PARTS_AFTER_ROWS = 16
_SCALE_RANGE = 2.0**-20, 2.0**20  # a few of these multiplied stay far inside f32
_RESIDUAL_BINDINGS = 5


def epilogue(
    function: str, arguments: Sequence[Lazy], shape: Shape, dtype: DType, caps: Caps
) -> Step | None:
    """A step that makes one of the arguments and applies the function too, if one can."""
    for at, own in enumerate(arguments):
        step, others = own.producer, [*arguments[:at], *arguments[at + 1 :]]
        if step is None or (own.shape, own.dtype) != (shape, dtype) or own in others:
            continue
        merged: Step | None = None
        if isinstance(step, RowsStep):
            merged = _after_rows(step, function, arguments, at, caps)
        elif isinstance(step, ProductStep):
            if function in ACTIVATIONS and not step.activation:
                merged = replace(step, activation=function, residual_first=bool(step.residual))
            elif function == "add":
                merged = _added(step, others[0], caps)
            elif function == "multiply" and isinstance(step, LinearStep) and step.activation:
                if isinstance(added := _added(step, others[0], caps), LinearStep):
                    merged = replace(added, residual_multiplies=True)
            elif function == "multiply" or (function == "divide" and not at):
                merged = _scaled(
                    step, scale_of(others[0].term), 1 if function == "multiply" else -1
                )
        if merged:
            return replace(merged, out=Placed.fresh(step.out.storage.dtype, shape))
    return None


def prologue(x: Lazy) -> tuple[Placed, RmsNorm | Glu, Placed | None] | None:
    """What a product may read in place of x, how it then makes x, and a norm's weight."""
    match x.producer, x.term:
        case RowsStep(
            how="rms",
            axis=1,
            before=Read(source),
            after=Call("multiply", (Read(row), Read(weight))),
        ) as step, _ if row == RESULT:
            whole = View((x.shape[0], weight.storage.size), (0, 1))
            if (weight.view, weight.storage.dtype) == (whole, F32) and not weight.storage.inside:
                return source, RmsNorm(step.epsilon), weight
        case _, Call("multiply", (Call(activation, (Read(gate),)), Read(up))):
            further = up.view.offset - gate.view.offset
            alike = (gate.storage, gate.view.strides) == (up.storage, up.view.strides)
            if activation in ACTIVATIONS and alike and further > 0:
                return gate, Glu(activation, further), None
    return None


def scale_of(term: Term) -> float | None:
    """The number, if the term is one that a product's alpha can take."""
    if not isinstance(term, Number):
        return None
    number = float(np.uint32(term.bits).view(np.float32))
    return number if _SCALE_RANGE[0] <= abs(number) <= _SCALE_RANGE[1] else None


def laid_out_for(value: Lazy, axes: Sequence[int]) -> Step | None:
    """A product that writes so that a transpose of its result is contiguous.

    That saves the copy which attention needs to put its heads side by side again.
    """
    step = value.producer
    if not isinstance(step, MatmulStep) or not axes or axes[-1] != value.ndim - 1:
        return None
    laid = Placed.fresh(step.out.storage.dtype, tuple(value.shape[axis] for axis in axes))
    back = (axes.index(axis) for axis in range(len(axes)))
    return replace(step, out=laid.viewed(laid.view.permuted(*back)))


def live(steps: Sequence[Step], outputs: Iterable[Placed]) -> list[Step]:
    """Those on which an output or some state depends."""
    wanted: set[Storage] = {placed.root for placed in outputs}
    kept = []
    for step in reversed(steps):
        if any(placed.root in wanted or placed.root.memory for placed in step.writes()):
            kept.append(step)
            wanted.update(placed.root for placed in step.reads())
    return kept[::-1]


def in_waves(steps: Sequence[Step]) -> list[list[Step]]:
    """Neighbouring products of one x go together, as Q, K and V do when their formats differ."""
    waves: list[list[Step]] = []
    for step in steps:
        last = waves[-1][-1] if waves else None
        if (
            isinstance(step, LinearStep)
            and isinstance(last, LinearStep)
            and step.x == last.x
            and not step.residual
            and not (step.bias and any(step.bias.root is it.out.root for it in waves[-1]))
        ):
            waves[-1].append(step)
        else:
            waves.append([step])
    return waves


def with_post_norms(waves: Sequence[list[Step]], caps: Caps) -> list[list[Step]]:
    """A normed branch that joins the stream goes into the products that read the sum next.

    The first of them writes the sum for its other readers.
    """
    merged: list[list[Step]] = []
    for wave in waves:
        products = [
            it for it in wave if isinstance(it, LinearStep) and type(it.prologue) is not Glu
        ]
        rows = merged[-1][0] if merged and len(products) == len(wave) else None
        if (
            isinstance(rows, RowsStep)
            and len(merged[-1]) == 1
            and builds_fragments(caps)
            and all([*_reading(it, rows.out.root)] == [rows.out] == [it.x] for it in products)
            and (found := _post_norm(rows))
        ):
            x, joining = found
            spares = (Placed.fresh(F32, x.view.shape) for _ in products[1:])
            merged[-1] = [
                replace(it, x=x, joining=joining._replace(joined=joined))
                for it, joined in zip(products, (rows.out, *spares), strict=True)
            ]
        else:
            merged.append(wave)
    return merged


def _reading(step: Step, root: Storage) -> Iterator[Placed]:
    return (it for it in step.reads() if it.root is root)


def _post_norm(step: RowsStep) -> tuple[Placed, Joining] | None:
    """The branch and how it joins, if the step does that and all lies as a product needs."""
    after, inputs = step.after, dict[str, Placed]()
    match after:
        case Call("multiply", (Call("add") as joined, Read(gain))):
            after, inputs["gain"] = joined, gain
    match step.how, step.before, after:
        case "rms", Read(x), Call(
            "add", (Read(stream), Call("multiply", (Read(row), Read(weight))))
        ):
            inputs |= {"stream": stream, "post_norm": weight}
        case _:
            return None
    shape = step.out.view.shape
    is_plain = row == RESULT and all(isinstance(it, Placed) for it in inputs.values())
    if not is_plain or len(shape) != 2 or step.axis != 1:
        return None
    views = {"post_norm": View(shape, (0, 1)), "gain": View(shape, (0, 0))}
    for name, it in (*inputs.items(), ("x", x), ("joined", step.out)):
        (view, dtype), wanted = it.spec, views.get(name) or View.contiguous(shape)
        if (view.broadcast(shape), dtype) != (wanted.broadcast(shape), F32):
            return None
    return x, Joining(PostNorm(step.epsilon, "gain" in inputs), inputs, step.out)


def _after_rows(
    step: RowsStep, function: str, arguments: Sequence[Lazy], at: int, caps: Caps
) -> Step | None:
    shape = arguments[at].shape
    terms = [with_views(it.term, lambda view: view.broadcast(shape)) for it in arguments]
    after = Call(function, (*terms[:at], step.after, *terms[at + 1 :]))
    operands = len(sources(step.before, after)) - 1  # the row's own result is in no buffer
    if operands > most_inputs(caps) or len(list(parts(after))) > _MOST_PARTS_AFTER_ROWS:
        return None
    return replace(step, after=after)


def _scaled(step: ProductStep, number: float | None, power: int) -> Step | None:
    if not isinstance(step, MatmulStep) or number is None or step.activation or step.residual:
        return None
    alpha, beta = step.alpha * number**power, step.beta * number**power
    in_range = _SCALE_RANGE[0] <= abs(alpha) <= _SCALE_RANGE[1]
    return replace(step, alpha=alpha, beta=beta) if in_range else None


def _added(step: ProductStep, other: Lazy, caps: Caps) -> Step | None:
    addend = other.placed
    if addend is None or step.residual:
        return None
    constant = addend.storage.constant
    if constant is not None and step.out.storage.dtype == F16 and not fits_f16(constant):
        return None  # a mask, which would become infinite
    has_room = not step.bias and not step.activation
    if isinstance(step, MatmulStep) and has_room and constant is not None:
        return replace(step, bias=addend, beta=1.0)
    if isinstance(step, LinearStep):
        if has_room and constant is not None and other.shape == step.weight.shape[:1]:
            return replace(step, bias=addend)
        if not other.shape or not as_matrix(addend.view):
            return None
    alike = (other.shape, addend.storage.dtype) == (step.out.view.shape, step.out.storage.dtype)
    if alike and caps.max_bindings >= _RESIDUAL_BINDINGS:
        return replace(step, residual=addend)
    return None
