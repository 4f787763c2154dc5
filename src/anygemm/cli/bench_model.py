"""`anygemm bench FILE.gguf --tests`."""

from anygemm.bench.model import Rate, parse_tests, time_model
from anygemm.cli import results, units
from anygemm.cli.devices import device_record
from anygemm.cli.output import print_json, print_table, print_text
from anygemm.gguf_file import open_gguf
from anygemm.llm import hub
from anygemm.llm.outline import read_outline
from anygemm.runtime import discovery


def bench_model(
    file: str, tests: str, device_name: str | None, precision: str | None, profile: bool, json: bool
) -> None:
    wanted, device = parse_tests(tests), discovery.device(device_name)
    with open_gguf(hub.local_path(file, read_outline)) as model:
        rates = time_model(model, wanted, device, profile, results.progress, precision)
    if json:
        records = list(map(_record, rates))
        print_json(
            {"device": device_record(device), "note": results.caveat(device), "tests": records}
        )
        return
    print_text(results.device_title(device), "bold")
    print_text()
    rows = ([rate.test.name, units.figure(rate.tokens_per_second)] for rate in rates)
    print_table(("test", "tokens/s"), rows, numeric={"tokens/s"})
    for rate in rates if profile else ():
        total, headers = sum(it.seconds for it in rate.profile), ("dispatches", "time", "share")
        shares = (
            [
                it.part,
                it.kernel,
                str(it.dispatches),
                units.duration(it.seconds),
                f"{it.seconds / total:.0%}",
            ]
            for it in rate.profile
        )
        print_text()
        print_table((f"last pass of {rate.test.name}", "kernel", *headers), shares, numeric=headers)
    results.print_caveat(device)


def _record(rate: Rate) -> dict[str, object]:
    return {
        "test": rate.test.name,
        "tokens_per_second": rate.tokens_per_second,
        "profile": [share._asdict() for share in rate.profile],
    }
