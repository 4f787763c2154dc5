"""The parts, in the order of the README's rows. Each has a block in the docs."""

from benchmarks.scoreboard.parts import dense, host, model, onnx, products

PARTS = {part.name: part for it in (model, products, dense, onnx, host) for part in it.PARTS}
