"""The graphs in INPUTS/onnx, from NumPy arrays to NumPy arrays, beside ONNX Runtime WebGPU.

ncnn runs too, for a graph that has the files of `pnnx MODEL.onnx fp16=0` beside it. Each side's
last timed output is compared with ONNX Runtime's CPU result at f32. With f16, ONNX Runtime runs a
converted model whose inputs and outputs stay f32. Our "split" stands beside their f32 run.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from anygemm.bench.graph import made_up_feeds
from anygemm.onnx import InferenceSession
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Case, Headline, Options, Part, Reading, Readings
from benchmarks.scoreboard.parts.dense import INTERFACES, ORT
from benchmarks.scoreboard.sides import Entry, Pace, time_sides

CAPTURED, NCNN = f"{ORT}, captured", "ncnn"
SIDES = (*INTERFACES, ORT, CAPTURED, NCNN)
SIZES = {"batch_size": 32, "sequence_length": 128}
BOUNDS = {"f32": 1e-5, "split": 1e-5, "f16": 5e-3}
PEER_BOUNDS = {"f32": 1e-3, "split": 1e-3, "f16": 5e-2}
PACE = Pace(0.15, 51)  # a peer's single runs differ by half

Feeds = dict[str, NDArray]
Run = Callable[[], list[NDArray]]


def measure(options: Options) -> Iterator[Reading]:
    paths = sorted(options.inputs.glob("onnx/*.onnx"))
    if not paths:
        raise SystemExit(f"{options.inputs / 'onnx'} holds no .onnx file. Put the graphs there.")
    cases = ({"model": path.stem, "type": dtype} for path in paths for dtype in BOUNDS)
    for reading in time_sides(prepare, list(filter(options.wants, cases)), SIDES, PACE, options):
        yield reading
        split = {**reading.case, "type": "split"}
        if (
            reading.side not in INTERFACES
            and reading.case["type"] == "f32"
            and options.wants(split)
        ):
            yield reading._replace(case=split)


def prepare(options: Options, share: Sequence[Case], stack: ExitStack) -> Iterator[Entry]:
    ort.set_default_logger_severity(3)
    for case in share:
        path, dtype = options.inputs / "onnx" / f"{case['model']}.onnx", case["type"]
        sessions = {side: InferenceSession(path, it, dtype) for side, it in INTERFACES.items()}
        inputs = sessions[OURS].get_inputs()
        named = {size for it in inputs for size in it.shape or ()}
        sizes = {**(dict.fromkeys(SIZES, 2) if options.tiny else SIZES), **options.dims}
        feeds = made_up_feeds(inputs, {}, {name: sizes[name] for name in sizes.keys() & named})
        wanted = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)
        case = {**case, "input": " × ".join(map(str, next(iter(feeds.values())).shape))}
        for side, session in sessions.items():
            yield entry(case, side, partial(session.run, None, feeds), wanted, BOUNDS[dtype])
        has_peers = dtype == "split" and options.wants({**case, "type": "f32"})
        if not (options.ours or has_peers):
            yield from peer_entries(case, path, feeds, wanted)


def peer_entries(case: Case, path: Path, feeds: Feeds, wanted: list[NDArray]) -> Iterator[Entry]:
    from benchmarks.onnx_runtime import OnnxRuntime

    described = OnnxRuntime().description
    peers = {ORT: (peer_run, described), CAPTURED: (partial(captured_peer_run, wanted), described)}
    if path.with_suffix(".ncnn.param").exists():
        peers[NCNN] = ncnn_run, f"ncnn {version('ncnn')}"
    for side, (make, release) in peers.items():
        try:
            run = make(path, feeds, case["type"])
            run()
        except Exception as error:  # each runtime has its own types
            print(f"{side} cannot run {case}: {' '.join(str(error).split())[:200]}", flush=True)
        else:
            yield entry(case, side, run, wanted, PEER_BOUNDS[case["type"]])._replace(
                version=release
            )


def entry(case: Case, side: str, run: Run, wanted: list[NDArray], bound: float) -> Entry:
    last: list[NDArray] = []

    def seconds() -> float:
        start = time.perf_counter()
        results = run()
        taken = time.perf_counter() - start
        last[:] = results
        return taken

    return Entry(case, side, seconds, partial(error_of, last, wanted), bound)


def _peer_session(path: Path, feeds: Feeds, precision: str, captured: bool) -> ort.InferenceSession:
    from benchmarks.onnx_runtime import webgpu_device  # no dependency of the tests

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
    errors = [np.linalg.norm(a.astype(np.float64) - b) / np.linalg.norm(b) for a, b in pairs]
    return float(np.max(errors))  # which keeps a NaN


def table(readings: Readings) -> str:
    sides, rows = [side for side in SIDES if readings.value(side)], []
    for case in readings.cases():
        own = readings.where(**case)
        times = (tables.time(own.value(side), 1e-3) for side in sides)
        ratio = tables.ratio(own.ratios(OURS, ORT, NCNN))
        errors = map(tables.error, (own.error(*INTERFACES), own.error(ORT)))
        first = case == readings.where(model=case["model"]).cases()[0]
        model = f"{case['model']}, {case['input']}" if first else ""
        rows.append([model, case["type"], *times, ratio, *errors])
    return tables.table(["Model", "Type", *sides, "Ratio", "Error", f"{ORT}'s"], rows)


def headline(readings: Readings) -> Headline:
    ratios = readings.ratios(OURS, ORT, NCNN)
    work = f"ONNX graphs, host to host: {', '.join(readings.distinct('model'))}"
    beside = "ONNX Runtime WebGPU" + (", ncnn" if readings.value(NCNN) else "")
    return Headline(work, f"{min(ratios):.1f}× to {max(ratios):.1f}×", beside)


PARTS = (Part("onnx", measure, table, headline),)
