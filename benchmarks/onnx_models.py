"""Whole ONNX models, from NumPy arrays to NumPy arrays, beside ONNX Runtime WebGPU and ncnn.

    python -m benchmarks.onnx_models MODEL.onnx ... [--dim NAME=SIZE] [--precision f16]

It needs `onnxruntime` and `onnxruntime-ep-webgpu`. For ncnn it needs `ncnn`, and the files that
`pnnx MODEL.onnx fp16=0` leaves beside the model. A runtime that cannot run a model gets a row that
says why. The runtimes take turns, and each one's last timed output is compared with ONNX Runtime's
CPU result at f32. With f16, ONNX Runtime runs a converted model whose inputs and outputs stay f32.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from anygemm.bench.graph import made_up_feeds
from anygemm.measure.timing import median_seconds
from anygemm.onnx import InferenceSession

Feeds = dict[str, NDArray]
Run = Callable[[], list[NDArray]]


def anygemm_run(device: str, path: Path, feeds: Feeds, precision: str) -> Run:
    return partial(InferenceSession(path, device, precision).run, None, feeds)


def _peer_session(path: Path, feeds: Feeds, precision: str, captured: bool) -> ort.InferenceSession:
    from benchmarks.onnx_runtime import webgpu_device  # without it, the others still run

    model, options = onnx.load(path), ort.SessionOptions()
    # Fixed sizes let it fold its arithmetic on shapes, as we do; capturing requires that.
    for declared in (it for it in model.graph.input if it.name in feeds):
        sizes = zip(declared.type.tensor_type.shape.dim, feeds[declared.name].shape, strict=True)
        for dim, size in sizes:
            if dim.dim_param:
                options.add_free_dimension_override_by_name(dim.dim_param, size)
    if precision == "f16":
        from onnxruntime.transformers.onnx_model import OnnxModel

        converted = OnnxModel(model)
        converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        converted.topological_sort()
        model = converted.model
    options.enable_mem_pattern = not captured
    options.add_provider_for_devices([webgpu_device()], {"enableGraphCapture": str(int(captured))})
    return ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def peer_run(path: Path, feeds: Feeds, precision: str) -> Run:
    return partial(_peer_session(path, feeds, precision, captured=False).run, None, feeds)


def captured_peer_run(wanted: list[NDArray], path: Path, feeds: Feeds, precision: str) -> Run:
    """A captured graph reads and writes fixed buffers, so the copies are made here."""
    session = _peer_session(path, feeds, precision, captured=True)
    binding = session.io_binding()

    def on_device(like: NDArray) -> ort.OrtValue:
        return session.create_ortvalue_from_shape_and_type(like.shape, like.dtype.type, "webgpu")

    inputs, outputs = list(map(on_device, feeds.values())), list(map(on_device, wanted))
    for name, value in zip(feeds, inputs, strict=True):
        binding.bind_ortvalue_input(name, value)
    for declared, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(declared.name, value)

    def run() -> list[NDArray]:
        results = [np.empty_like(it) for it in wanted]
        ort.copy_tensors(list(map(ort.OrtValue.ortvalue_from_numpy, feeds.values())), inputs)
        session.run_with_iobinding(binding)
        ort.copy_tensors(outputs, list(map(ort.OrtValue.ortvalue_from_numpy, results)))
        return results

    return run


def ncnn_run(path: Path, feeds: Feeds, precision: str) -> Run:
    import ncnn

    files = [path.with_suffix(f".ncnn.{kind}") for kind in ("param", "bin")]
    if not all(file.exists() for file in files):
        raise FileNotFoundError(f"run `pnnx {path.name} fp16=0` first")
    if any(len(array) != 1 or array.dtype != np.float32 for array in feeds.values()):
        raise ValueError("it is timed only on f32 inputs with a batch of one")
    if not ncnn.get_gpu_count():
        raise RuntimeError("it finds no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = precision == "f16"
    net.opt.use_fp16_arithmetic = precision == "f16"
    if net.load_param(str(files[0])) or net.load_model(str(files[1])):
        raise RuntimeError("it cannot load the converted model")

    def run() -> list[NDArray]:
        with net.create_extractor() as extractor:
            for name, array in zip(net.input_names(), feeds.values(), strict=True):
                extractor.input(name, ncnn.Mat(array[0]))
            return [np.array(extractor.extract(name)[1])[None] for name in net.output_names()]

    return run


def error_of(results: list[NDArray], wanted: list[NDArray]) -> float:
    pairs = zip(results, wanted, strict=True)
    return max(np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b) for a, b in pairs)


def compare(path: Path, devices: list[str], sizes: dict[str, int], precision: str) -> None:
    inputs = InferenceSession(path, devices[0]).get_inputs()
    named = {size for it in inputs for size in it.shape or ()}
    feeds = made_up_feeds(inputs, {}, {name: sizes[name] for name in sizes.keys() & named})
    wanted = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
    makers = {f"anygemm {device}": partial(anygemm_run, device) for device in devices}
    makers["ONNX Runtime WebGPU"] = peer_run
    makers["ONNX Runtime WebGPU, captured"] = partial(captured_peer_run, wanted)
    makers["ncnn Vulkan"] = ncnn_run

    print(f"\n{path.name} at {precision}, {', '.join(str(it.shape) for it in feeds.values())}")
    runs, last = {}, {}
    for name, make in makers.items():
        try:
            run = make(path, feeds, precision)
            run()
            runs[name] = run
        except Exception as error:  # each runtime has its own types
            print(f"{name:32}cannot run: {' '.join(str(error).split())[:200]}")

    def timed(name: str) -> float:
        runs[name]()  # pays for the GPU's change from the last runtime's context
        start = time.perf_counter()
        last[name] = runs[name]()
        return time.perf_counter() - start

    times = median_seconds([partial(timed, name) for name in runs], rounds=15)
    for name, seconds in zip(runs, times, strict=True):
        figures = f"{seconds * 1e3:10.2f} ms {seconds / times[0]:6.2f}× the first"
        print(f"{name:32}{figures}   error {error_of(last[name], wanted):.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=SIZE")
    parser.add_argument("--precision", choices=("f32", "f16"), default="f32")
    parser.add_argument("--devices", default="vulkan,webgpu", help="anygemm's, with commas")
    options = parser.parse_args()
    sizes = {name: int(size) for name, size in (dim.split("=") for dim in options.dim)}
    ort.set_default_logger_severity(3)
    for path in options.models:
        compare(path, options.devices.split(","), sizes, options.precision)


if __name__ == "__main__":
    main()
