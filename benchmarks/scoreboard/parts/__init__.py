"""The parts, in the order of the README's rows. Each has a block in the docs."""

from benchmarks.scoreboard.parts import (
    calibration,
    cublas,
    dense,
    host,
    model,
    onnx,
    portable,
    products,
    serving,
    speculation,
    tensors,
)

PARTS = {
    part.name: part
    for it in (
        model,
        portable,
        products,
        dense,
        cublas,
        onnx,
        host,
        tensors,
        speculation,
        serving,
        calibration,
    )
    for part in it.PARTS
}
