"""Merge tuning tables into the one that ships for their architecture.

    ANYGEMM_TABLES=none ANYGEMM_CACHE_DIR=measured anygemm tune MODEL.gguf
    python -m scripts.ship_table measured/tables/*.json

From Python, `ship(Origin.of(caps), Table.of([(problem, choice), ...]))`.
"""

import argparse
from pathlib import Path

from anygemm.planner.table import KERNEL_VERSION, Table
from anygemm.runtime.table_format import Origin, dump_table, parse_table
from anygemm.runtime.table_store import shipped_path


def ship(origin: Origin, table: Table, fresh: bool = False) -> Path:
    """What is shipped already stays, unless `fresh` is set or it is for other kernels."""
    path = shipped_path(origin)
    if path is None:
        raise SystemExit(f"{origin.gpu} is of no family in planner/devices.")
    if origin.kernel_version != KERNEL_VERSION:
        raise SystemExit(f"The table is for kernels of version {origin.kernel_version}.")
    if path.exists() and not fresh:
        made, shipped = parse_table(path.read_bytes())
        if made.kernel_version == KERNEL_VERSION:
            table = shipped.updated(table)
    path.write_text(dump_table(origin, table), encoding="utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path, help="a later one wins a bucket")
    parser.add_argument("--fresh", action="store_true", help="drop what is shipped now")
    args = parser.parse_args()
    for number, file in enumerate(args.tables):
        origin, table = parse_table(file.read_bytes())
        path = ship(origin, table, args.fresh and not number)
        print(f"{len(table.entries)} entries and {len(table.layouts)} layouts into {path}")


if __name__ == "__main__":
    main()
