"""Runs the command line in this process."""

import json
from typing import Any, NamedTuple

import pytest

from anygemm.cli import main
from tests.bench.models import write_model


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self) -> Any:
        return json.loads(self.out, parse_constant=lambda token: pytest.fail(f"{token} in JSON"))


@pytest.fixture
def run(capsys, monkeypatch):
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments: object) -> Outcome:
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.gguf")
