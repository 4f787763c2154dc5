"""`tune`: from a user's operands to a tuning run."""

import math
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError, warn_caller
from anygemm.core.op import Op, TensorSpec
from anygemm.core.ops.matmul import Dense, Matmul, Strided
from anygemm.core.plan import Plan
from anygemm.ops.explain import explain
from anygemm.ops.tensor import Tensor
from anygemm.planner.families import family_of
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight
from anygemm.tuner.outcome import Tuning


def tune(
    products: Iterable[tuple[ArrayLike | Tensor, ArrayLike | Tensor | Weight] | Plan[Any]],
    seconds: float = 60,
    *,
    device: Device | str | None = None,
    precision: str | None = None,
    refuted: bool = False,
    progress: bool = True,
) -> Tuning:
    """Search for faster plans for pairs `(x, w)` of `linear` or `(a, b)` of `matmul`.

    Any other call is given as its plan, from `explain`. Winners are checked against float64, used
    from now on, and saved for later processes. Only the operands' shapes, types and strides count.
    `refuted` also tries what the priors deny.
    """
    # Imported here to keep `import anygemm` short.
    from anygemm.tuner.subjects import gather
    from anygemm.tuner.tuning_run import TuningRun

    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds must be a positive, finite number, not {seconds!r}.")
    items = _items(products)
    pairs = [item for item in items if not isinstance(item, Plan)]
    homes = [it.device for pair in pairs for it in pair if isinstance(it, Tensor | Weight)]
    target = homes[0] if homes and device is None else discovery.device(device)
    problems = []
    for item in items:
        if isinstance(item, Plan):
            problems.append((_tunable(item, target), False))
        else:
            op = _tunable(explain(*item, device=target, precision=precision), target)
            problems.append((op, isinstance(item[1], Weight) and len(item[1].shape) == 2))
    tuning_run = TuningRun(target, _tell if progress else lambda _: None, refuted)
    tuning = tuning_run.run(gather(problems), float(seconds))
    if tuning.unsaved:
        warn_caller(tuning.unsaved, RuntimeWarning)
    return tuning


def _items(products: Any) -> list[Any]:
    items = list(products) if isinstance(products, Iterable) else []
    pairs = (item for item in items if not isinstance(item, Plan))
    if not items or not all(
        isinstance(pair, tuple | list) and len(pair) == 2 and not callable(pair[0])
        for pair in pairs
    ):
        raise ArgumentError(
            "`tune` takes a list of one pair or plan or more, as in "
            "`tune([(x, w), explain(conv2d, images, filters)])`."
        )
    return items


def _tunable(plan: Plan[Any], device: Device) -> Op:
    op: Op = plan.problem
    family = family_of(op)
    if plan.device != device.name:
        raise ArgumentError(
            f"A plan is for {plan.device}, and `tune` would run on {device.name}. Give it the "
            "plan's `device=`."
        )
    if family.asked(op):
        raise ArgumentError("`tune` chooses the kernel. Make the plan without `kernel=`.")
    specs = (it for it in {**op.inputs, **op.outputs}.values() if isinstance(it, TensorSpec))
    if not family.bucket(op) or any(0 in it.view.shape for it in specs):
        raise ArgumentError(f"There is nothing to tune in {op.summary()}. Leave it out.")
    return _near_the_start(op) if isinstance(op, Matmul) else op


def _near_the_start(op: Matmul) -> Matmul:
    """A view deep in a large tensor needs no buffer so large. Its alignment is kept."""

    def moved(name: str) -> Strided:
        at = op.placement(name)
        return at._replace(offset=at.offset - op.spec(name).view.reach().start // 8 * 8)

    w = op.w._replace(at=moved("w")) if isinstance(op.w, Dense) else op.w._replace(place=0)
    return op._replace(x=moved("x"), y=moved("y"), w=w)


def _tell(message: str) -> None:
    print(f"tuning: {message}", file=sys.stderr, flush=True)
