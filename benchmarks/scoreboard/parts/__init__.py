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
    for part in (
        *model.PARTS,
        *portable.PARTS,
        *model.FAMILY_PARTS,
        *serving.PARTS,
        *speculation.PARTS,
        *products.PARTS,
        *dense.PARTS,
        *cublas.PARTS,
        *onnx.PARTS,
        *tensors.PARTS,
        *host.PARTS,
        *calibration.PARTS,
    )
}
