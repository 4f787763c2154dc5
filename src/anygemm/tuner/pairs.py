"""`tune`: from a user's operands to a tuning run."""

import math
import sys
from collections.abc import Iterable
from numbers import Real
from typing import Any

from numpy.typing import ArrayLike

from anygemm.core.errors import ArgumentError, warn_caller
from anygemm.ops.explain import explain
from anygemm.ops.tensor import Tensor
from anygemm.runtime import discovery
from anygemm.runtime.device import Device
from anygemm.runtime.weight import Weight
from anygemm.tuner.outcome import Tuning


def tune(
    products: Iterable[tuple[ArrayLike | Tensor, ArrayLike | Tensor | Weight]],
    seconds: float = 60,
    *,
    device: Device | str | None = None,
    precision: str | None = None,
    refuted: bool = False,
    progress: bool = True,
) -> Tuning:
    """Search for faster plans for pairs `(x, w)` of `linear` or `(a, b)` of `matmul`.

    Winners are checked against float64, used from now on, and saved for later processes. Only
    the operands' shapes, types and strides count. `refuted` also tries what the priors deny.
    """
    # Imported here to keep `import anygemm` short.
    from anygemm.tuner.subjects import gather
    from anygemm.tuner.tuning_run import TuningRun

    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds must be a positive, finite number, not {seconds!r}.")
    pairs = _pairs(products)
    homes = [it.device for pair in pairs for it in pair if isinstance(it, Tensor | Weight)]
    target = homes[0] if homes and device is None else discovery.device(device)
    problems = []
    for x, w in pairs:
        problem = explain(x, w, device=target, precision=precision).problem
        if not problem.m * problem.w.n * problem.w.k:
            raise ArgumentError("An empty product has nothing to tune. Leave it out.")
        problems.append((problem, isinstance(w, Weight) and len(w.shape) == 2))
    tuning_run = TuningRun(target, _tell if progress else lambda _: None, refuted)
    tuning = tuning_run.run(gather(problems), float(seconds))
    if tuning.unsaved:
        warn_caller(tuning.unsaved, RuntimeWarning)
    return tuning


def _pairs(products: Any) -> list[Any]:
    pairs = list(products) if isinstance(products, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ArgumentError("`tune` takes a list of one pair or more, as in `tune([(x, w)])`.")
    return pairs


def _tell(message: str) -> None:
    print(f"tuning: {message}", file=sys.stderr, flush=True)
