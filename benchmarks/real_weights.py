"""Check every matrix of a GGUF file on the default plans, against `gguf.dequantize` in float64.

python -m benchmarks.real_weights FILE.gguf
"""

import argparse
from collections import defaultdict

import gguf
import numpy as np

import anygemm as ag


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--m", default="1,2,4,8,16,32,64,129,512")
    args = parser.parse_args()
    rng, errors = np.random.default_rng(0), defaultdict(list)
    with ag.open_gguf(args.file) as file:
        for tensor in gguf.GGUFReader(args.file).tensors:
            if len(tensor.shape) != 2:
                continue
            w = file.weight(tensor.name)
            if w.raw().tobytes() != tensor.data.tobytes():
                raise SystemExit(f"{tensor.name} does not read back as it is in the file")
            exact = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float64)
            for m in args.m.split(","):
                x = rng.standard_normal((int(m), w.shape[1]), dtype=np.float32)
                expected = x @ exact.T
                error = np.linalg.norm(ag.linear(x, w) - expected) / np.linalg.norm(expected)
                errors[w.format, ag.explain(x, w).kernel].append(error)
    print(ag.device().name)
    for (format, kernel), found in sorted(errors.items()):
        print(f"{format} {kernel}: {len(found)} products, worst error {np.max(found):.1e}")
    if not np.max([np.max(found) for found in errors.values()]) <= 1e-3:
        raise SystemExit("an error passes 1e-3")


if __name__ == "__main__":
    main()
