"""Tables on disk."""

import errno
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import anygemm as ag
from anygemm.core.errors import UnwritableFileError
from anygemm.core.op import Stored
from anygemm.core.ops.matmul import BatchAxis, Dense, DenseMatmul, QuantizedMatmul, Strided
from anygemm.layouts import LAYOUTS
from anygemm.planner.choose import entry_choice
from anygemm.planner.family import Bucket, Choice
from anygemm.planner.table import KERNEL_VERSION, Entry, Shape, Table
from anygemm.runtime import table_store
from anygemm.runtime.table_format import Origin, dump_table, parse_table
from anygemm.runtime.table_store import load_tables, save_table, table_path
from scripts.ship_table import ship
from tests.oracle import caps_of
from tests.tuner.fakes import pair

VERSION_1 = Path(__file__).with_name("table_v1.json")


@pytest.fixture
def caps():
    return caps_of("sim:nvidia")


@pytest.fixture
def path(caps):
    return save_table(caps, parse_table(VERSION_1.read_bytes())[1])


def layouts(*ns):
    return Table(layouts={Shape("Q4_K", n, 256): "rows" for n in ns})


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_version_1_opens_whole():
    """The file is as users have it, so it must never be regenerated."""
    origin, table = parse_table(VERSION_1.read_bytes())
    features = "coopmat,subgroups,f16,int8"
    assert origin == Origin("sim", "nvidia", "Simulated NVIDIA H200", features, "NumPy", 1)
    rows = "f32 row-major"
    dense = {"block_m": 32, "block_n": 64, "tokens": 4, "rows": 4, "buffers": 1, "teams": 1}
    direct = {"block_m": 72, "block_n": 256, "tile": "16x8x16", "subgroup_size": 32}
    assert table.entries == {
        Bucket("F32", "column-major", "f32", rows, rows, 3, 64, 64, 256): Entry(
            "packed", dense | {"block_k": 16, "unrolled": True}, 2
        ),
        Bucket("Q4_K", "fragment", "f16", rows, rows, 1, 136, 4096, 14336): Entry(
            "direct", direct | {"subgroups": 8, "ahead": 2}, 4
        ),
    }
    assert table.layouts == {Shape("Q6_K", 4096, 14336): "k_major"}
    assert parse_table(dump_table(origin, table).encode()) == (origin, table)


def problem_in(bucket):
    m, n, k = bucket.m, bucket.n, bucket.k
    x, y = Strided(bucket.x[:3], 0, k, 1), Strided(bucket.y[:3], 0, n, 1)
    if bucket.layout in LAYOUTS:
        w = Stored(bucket.format, bucket.layout, n, k, (n,))
        return QuantizedMatmul(m, w, x, y, precision=bucket.precision)
    w = Dense(n, k, Strided(bucket.format.lower(), 0, k, 1))
    batch = (BatchAxis(bucket.batch, m * k, n * k, m * n),)
    return DenseMatmul(m, w, x, y, precision=bucket.precision, batch=batch)


def test_every_shipped_entry_is_valid_for_the_present_kernels(caps):
    origin, table = parse_table((table_store.SHIPPED / "vulkan-hopper.json").read_bytes())
    assert origin.kernel_version == KERNEL_VERSION
    assert set(table.layouts.values()) <= set(LAYOUTS)
    for bucket, entry in table.entries.items():
        choice = entry_choice(entry, problem_in(bucket), caps)
        assert isinstance(choice, Choice), f"{bucket}: {choice}"


def test_a_shipped_table_serves_its_architecture_and_can_be_turned_off(caps, tmp_path, monkeypatch):
    monkeypatch.setattr(table_store, "SHIPPED", tmp_path)
    h200 = replace(caps, interface="vulkan", name="NVIDIA H200")
    ship(Origin.of(h200), layouts(1))
    ship(Origin.of(h200), layouts(2))
    h100 = replace(h200, name="NVIDIA H100 PCIe", driver="another")
    save_table(h100, layouts(3))

    def known(caps):
        return [n for n in (1, 2, 3) if load_tables(caps).layout_for(Shape("Q4_K", n, 256))]

    assert known(h100) == [1, 2, 3]
    assert known(replace(h100, interface="webgpu")) == known(replace(h100, name="NVIDIA L4")) == []
    assert known(replace(h100, tiles=())) == [1, 2]
    for wanted, found in (("user", [3]), ("shipped", [1, 2]), ("none", [])):
        monkeypatch.setenv("ANYGEMM_TABLES", wanted)
        assert known(h100) == found
    monkeypatch.setenv("ANYGEMM_TABLES", "off")
    with pytest.raises(ValueError, match="ANYGEMM_TABLES"):
        known(h100)


def test_reading_creates_nothing(cache, device):
    ag.explain(*pair(device))
    assert not cache.exists()


def test_processes_that_save_at_once_lose_nothing(caps):
    source = """
import sys, anygemm
from anygemm.planner.table import Shape, Table
from anygemm.runtime.table_store import save_table
caps = anygemm.device("sim:nvidia")._caps
print(flush=True), input()
for n in range(15):
    save_table(caps, Table(layouts={Shape(sys.argv[1], n, 256): "rows"}))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", source, name], **pipes) for name in "ab"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate(timeout=60)
    assert len(load_tables(caps).layouts) == 30


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(b"\xff\x00\x80"),
        lambda path: path.write_text("[]"),
        lambda path: path.write_text("[" * 100_000),
        lambda path: edit(path, entries=[{"problem": 1}]),
        lambda path: edit(path, driver="older"),
        lambda path: edit(path, kernel_version=KERNEL_VERSION - 1),
    ],
)
def test_a_damaged_or_stale_table_is_set_aside(caps, path, spoil):
    spoil(path)
    content = path.read_bytes()
    with pytest.warns(RuntimeWarning, match="set aside"):
        assert not load_tables(caps).entries
    assert not load_tables(caps).entries  # and warns no more
    path.write_bytes(content)
    with pytest.warns(RuntimeWarning, match="set aside"):
        save_table(caps, layouts(1))
    assert [old.read_bytes() for old in path.parent.glob("*.old*")] == [content, content]
    assert load_tables(caps).layouts == layouts(1).layouts


@pytest.mark.parametrize("change", [{"version": 2, "entries": 0}, {"kernel_version": 10**6}])
def test_a_later_releases_table_is_left_untouched(caps, path, change):
    edit(path, **change)
    content = path.read_bytes()
    with pytest.warns(RuntimeWarning, match="a later anygemm"):
        assert not load_tables(caps).entries
    with pytest.raises(UnwritableFileError, match="a later anygemm"):
        save_table(caps, layouts(1))
    assert path.read_bytes() == content
    assert not list(path.parent.glob("*.old*"))


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk_leaves_the_old_table_whole(caps, path, monkeypatch):
    content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"No space left.*ANYGEMM_CACHE_DIR"):
        save_table(caps, layouts(1))
    assert path.read_bytes() == content
    assert not list(path.parent.glob("*.draft"))


KILLED_WHILE_SAVING = """
import os, signal, anygemm as ag
from anygemm.planner.table import Shape, Table
from anygemm.runtime.table_store import save_table
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
save_table(ag.device("sim:nvidia")._caps, Table(layouts={Shape("Q4_K", 9, 256): "rows"}))
"""


def test_a_kill_during_a_write_leaves_the_old_table_and_no_lock(caps, path):
    content = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING]).returncode == -9
    assert path.read_bytes() == content
    save_table(caps, layouts(1))
    assert layouts(1).layouts.items() <= load_tables(caps).layouts.items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_table_that_an_editor_saved_again(caps, path, encoding):
    before = load_tables(caps)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_tables(caps).entries == before.entries != {}


def test_a_damaged_table_on_a_read_only_disk_costs_only_a_warning(caps, path, monkeypatch):
    path.write_text("{")
    monkeypatch.setattr(Path, "rename", failing(errno.EROFS))
    with pytest.warns(RuntimeWarning, match="not used: it is not JSON"):
        assert not load_tables(caps).entries


def test_a_drivers_name_for_a_device_stays_inside_the_folder(caps, cache):
    assert table_path(Origin.of(replace(caps, name="../../a/\0" * 99))).parent == cache / "tables"
