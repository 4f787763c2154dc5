"""The 8B model on a GPU that anygemm is made to know nothing of, beside its usual rates there."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace

import anygemm as ag
from anygemm.bench.model import parse_tests
from anygemm.measure.calibration import calibrate
from benchmarks.scoreboard import tables
from benchmarks.scoreboard.part import OURS, Options, Part, Reading, Readings
from benchmarks.scoreboard.parts import model, portable

CALIBRATED = f"{OURS} calibrated"


def measure(options: Options) -> Iterator[Reading]:
    alone = replace(options, ours=True)
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(ANYGEMM_CACHE_DIR=empty, ANYGEMM_DISABLE="profile")
        yield Reading({"what": "calibration"}, CALIBRATED, calibrate(ag.device()).seconds)
        yield from (it._replace(side=CALIBRATED) for it in rates(alone))
        del os.environ["ANYGEMM_DISABLE"]
        yield from rates(alone)


def rates(options: Options) -> Iterator[Reading]:
    return (it for it in portable.rates(options) if "test" in it.case)


def table(readings: Readings) -> str:
    rows = []
    for name in readings.distinct("test"):
        own, (test,) = readings.where(test=name), parse_tests(name)
        both = (f"{1 / own.value(side):,.0f}" for side in (CALIBRATED, OURS))
        rows.append([model.title(test), *both, tables.ratio(own.ratios(CALIBRATED, OURS))])
    seconds = readings.where(what="calibration").value(CALIBRATED)
    headers = ["Tokens a second", "Calibrated alone", "Default", "Ratio"]
    return f"{tables.table(headers, rows)}\n\nCalibration took {seconds:.1f} s."


PARTS = (Part("calibration", measure, table),)
