"""A graph's product steps, run by themselves on Tensors with any strides."""

from anygemm.core.ops.elementwise import Slide
from anygemm.graph.steps import ConvStep, MatmulStep
from anygemm.graph.values import Placed, Storage


def takes_residual(caps):
    return caps.max_bindings >= 5


def _placed(t):
    return None if t is None else Placed(Storage(t.dtype, 0, memory=t._memory), t._spec.view)


def _run(step, engine, kernel=None):
    for op, operands, _ in step.jobs(engine.caps):
        memory = {name: it.storage.memory for name, it in operands.items()}
        engine.run(op._replace(kernel=kernel if op.w.k else None), memory)


def multiply(a, b, c=None, *, out, alpha=1.0, beta=1.0, residual=None, **epilogue):
    operands = map(_placed, (out, a, c, b))
    _run(MatmulStep(*operands, alpha, beta, residual=_placed(residual), **epilogue), out._engine)


def convolve(x, w, bias, *, out, stride=(1, 1), pads=(0, 0, 0, 0), dilation=(1, 1), groups=1,
             residual=None, kernel=None, **epilogue):  # fmt: skip
    slides = tuple(map(Slide, w.shape[2:], stride, dilation, pads[:2], pads[2:]))
    operands = map(_placed, (out, x, bias, w))
    step = ConvStep(*operands, slides, groups, residual=_placed(residual), **epilogue)
    _run(step, out._engine, kernel)
