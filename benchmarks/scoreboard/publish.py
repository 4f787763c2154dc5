"""Write the docs' tables and the README's plot from the committed scoreboard.

    python -m benchmarks.scoreboard.publish [MEASURED.json ...]

The files' parts are merged into it first, except trials. A table goes between the lines
`<!-- scoreboard: PART -->` and `<!-- /scoreboard -->`. That of a part with no record is left alone.
"""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path
from statistics import mode

from benchmarks.scoreboard import board, tables
from benchmarks.scoreboard.part import OURS, Part, Readings
from benchmarks.scoreboard.parts import PARTS

BLOCK = re.compile(r"(<!-- scoreboard: (\S+) -->\n).*?(<!-- /scoreboard -->)", re.DOTALL)
HEADLINE, VERSIONS = "headline", "versions"
PAGES = board.ROOT / "README.md", *sorted(board.ROOT.glob("docs/*.md"))
PLOT = board.ROOT / "docs" / "against-llama-cpp.png"


def setting(record: board.Record) -> str:
    return f"{record['card']}, commit {record['commit']}"


def block(part: Part, readings: Readings, record: board.Record, usual: str = "") -> str:
    own = setting(record)
    return part.table(readings) + (f"\n\n{own}." if own != usual else "")


def versions(records: Iterable[board.Record]) -> str:
    found = {it for own in records for it in (f"Driver: {own['driver']}", *own["peers"].values())}
    return "\n".join(f"- {it}" for it in sorted(found, key=str.casefold))


def blocks(records: dict[str, board.Record]) -> dict[str, str]:
    readings = {name: publishable(name, record) for name, record in records.items()}
    usual = mode(map(setting, records.values()))
    found = {name: block(PARTS[name], readings[name], records[name], usual) for name in records}
    found[VERSIONS] = f"- {usual}, unless a table says otherwise\n{versions(records.values())}"
    headlines = {
        name: part.headline for name, part in PARTS.items() if part.headline and name in records
    }
    if headlines:
        rows = [
            (*headline(readings[name]), tables.error(readings[name].error(OURS)))
            for name, headline in headlines.items()
        ]
        cards = " or ".join(sorted({records[name]["card"] for name in headlines}))
        found[HEADLINE] = tables.table(
            ["Work", f"Speed on {cards}", "Beside", "Largest error"], rows
        )
    return found


def publishable(name: str, record: board.Record) -> Readings:
    readings = board.readings(record)
    if record["kind"] in board.NO_GPU:
        raise SystemExit(f"{name} ran on {record['card']}, which is no GPU. Measure it on one.")
    if wrong := [it for it in readings if it.side.startswith(OURS) and not it.right]:
        raise SystemExit(f"{name} holds a wrong output. Mend it and measure again: {wrong[0]}")
    return Readings(readings)


def rewritten(page: str, blocks: dict[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        start, name, end = found.groups()
        return f"{start}\n{blocks[name]}\n\n{end}" if name in blocks else found[0]

    return BLOCK.sub(replace, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measured", nargs="*", type=Path, help="written by the scoreboard's --json")
    records = board.load(board.COMMITTED)
    for path in parser.parse_args().measured:
        records |= {name: it for name, it in board.load(path).items() if name in PARTS}
    written = blocks(records)
    board.merge(board.COMMITTED, records)
    marked = {name for page in PAGES for _, name, _ in BLOCK.findall(page.read_text("utf-8"))}
    if unmarked := written.keys() - marked:
        raise SystemExit(f"Mark a block for {', '.join(sorted(unmarked))} in docs/performance.md.")
    for page in PAGES:
        page.write_text(rewritten(page.read_text("utf-8"), written), "utf-8")
    if record := records.get("products"):
        from benchmarks.scoreboard.plot import plot

        plot(Readings(board.readings(record)), record["card"], PLOT)
    left = [name for name in (HEADLINE, *PARTS) if name not in written]
    print(
        f"Written: {', '.join(written) or 'nothing'}. Left alone: {', '.join(left) or 'nothing'}."
    )


if __name__ == "__main__":
    main()
