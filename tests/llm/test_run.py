"""`anygemm run`, over a stand-in network."""

import io
import os
import re
import select
import subprocess
import sys
import time

import pytest

from anygemm.llm import Model
from tests.cli.conftest import run as run
from tests.llm.stand_in import says, stand_in, write_chat_model

DEVICE = r"device: No GPU \(stand-in\); context: 256 tokens\n"
RATE = r"prompt: \d+ tokens; answer: 6, the first after .+, then [\d,.]+ tokens/s; cut short\n"


@pytest.fixture
def path(tmp_path, monkeypatch):
    stand_in(monkeypatch)
    return write_chat_model(tmp_path / "model.gguf")


def answer(path, prompt):
    return "".join(Model(path).generate(prompt, max_tokens=6))


def chat(**contents):
    return [{"role": role.rstrip("2"), "content": text} for role, text in contents.items()]


def type_in(monkeypatch, text, terminal):
    keyboard = io.StringIO(text)
    keyboard.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdin", keyboard)
    monkeypatch.setitem(sys.modules, "readline", None)


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ((), chat(user="Hi")),
        (("--system", "Be brief"), chat(system="Be brief", user="Hi")),
        (("--raw", "--temperature", 0, "--top-k", 3, "--top-p", 0.5, "--seed", 1), "Hi"),
    ],
)
def test_one_answer(run, path, flags, prompt):
    code, out, err = run("run", path, "Hi", "--max-tokens", 6, *flags)
    assert (code, out) == (0, answer(path, prompt) + "\n")
    assert re.fullmatch(f"{DEVICE}{RATE}", err)


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        (["Why?"], chat(user=" a\nb\n\nWhy?")),
        (["c", "--raw"], " a\nb\nc"),
        (["--raw"], " a\nb\n"),
    ],
)
def test_piped_text_joins_the_prompt(run, path, monkeypatch, flags, prompt):
    type_in(monkeypatch, " a\nb\n", terminal=False)
    assert run("run", path, *flags, "--max-tokens", 6).out == answer(path, prompt) + "\n"


def test_reasoning_goes_to_stderr(run, path, monkeypatch):
    write_chat_model(path, template="Q{{ '<think>' if enable_thinking else 'Q' }}")
    stand_in(monkeypatch, next_token=says(2, b"Why</think>So"))
    _, out, err = run("run", path, "Hi", "--think", "--max-tokens", 13)
    assert out == "So\n" and "\nWhy\n\n" in err


ON_A_TERMINAL = """
import fcntl, signal, sys, termios, pytest
from anygemm.cli import main
from tests.llm.stand_in import stand_in
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
stand_in(pytest.MonkeyPatch())
main(["run", sys.argv[1], "--max-tokens", "6"])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no pseudo-terminals.")
def test_a_real_terminal(path):
    ours, theirs = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [sys.executable, "-c", ON_A_TERMINAL, path]

    def press(keys, until=r"\n.*> $"):
        os.write(ours, keys.encode())
        seen = ""
        while not re.search(until, seen):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096).decode()
        return seen

    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        try:
            press("")
            assert "forgets the conversation" in press("/help\r")
            press("half a line", until="line")
            time.sleep(0.2)  # readline heeds a signal only once it waits for a key
            press("\x03")
            assert answer(path, chat(user="One\n\nTwo")) in press("One\r\rTwo\r")
            press("/new\r")
            assert answer(path, chat(user="Hi")) in press("i\x01H\r")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_model_without_a_template_continues_but_cannot_chat(run, path):
    write_chat_model(path, template=None)
    _, out, err = run("run", path, "Hi", "--max-tokens", 6)
    assert out == answer(path, "Hi") + "\n" and "has no chat template" in err
    code, _, err = run("run", path)
    assert code == 1 and "cannot chat" in err


@pytest.mark.parametrize("text", ["Hi\n\nMore\n/new\nHi\n", "\ufeffHi\r\nMore\r\n/new\r\nHi"])
def test_a_piped_chat(run, path, monkeypatch, text):
    type_in(monkeypatch, text, terminal=False)
    first = answer(path, chat(user="Hi"))
    second = answer(path, chat(user="Hi", assistant=first, user2="More"))
    code, out, err = run("run", path, "--max-tokens", 6)
    assert (code, out) == (0, f"{first}\n{second}\n{first}\n")
    assert re.fullmatch(DEVICE + RATE * 3, err)


def test_a_pipe_in_another_encoding(run, path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    code, _, err = run("run", path)
    assert code == 1 and "not valid Unicode" in err


def test_a_typed_chat_outlives_ctrl_c_and_a_long_message(run, path, monkeypatch):
    first = answer(path, chat(user="Hi"))[:2]
    second = answer(path, chat(user="Hi", assistant=first, user2="More"))
    opening = Model(path).tokenize("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    stand_in(monkeypatch, fail_at=len(opening) + 3)
    type_in(monkeypatch, f"Hi\n{'Q' * 300}\nMore\n", terminal=True)
    code, out, err = run("run", path, "--max-tokens", 6)
    assert (code, out) == (0, f"> {first}\n> > {second}\n> \n")
    assert "the context holds 256" in err


def test_ctrl_c_ends_one_answer(run, path, monkeypatch):
    networks = stand_in(monkeypatch, fail_at=3)
    assert run("run", path, "Hello").code == 130 and networks[0].closed


def test_an_answer_cannot_drive_the_terminal(run, path, monkeypatch):
    script = "\x1b[2J\t\u200d\n".encode()
    stand_in(monkeypatch, next_token=says(1, script))
    assert run("run", path, "Q", "--raw", "--max-tokens", len(script)).out == "\\x1b[2J\t\u200d\n\n"


@pytest.mark.parametrize(
    "flags", ["--temperature -1", "--top-p 2", "--top-k -1", "--seed -1", "--context 0", "--raw"]
)
def test_a_bad_flag_is_refused_before_loading(run, flags):
    code, _, err = run("run", "absent.gguf", *flags.split())
    assert code == 2 and flags.split()[0][2:] in err.replace("_", "-")


def test_the_extras_are_not_imported_ahead_of_need():
    check = "assert not {'tokenizers', 'jinja2', 'huggingface_hub'} & set(sys.modules)"
    script = f"import sys, anygemm.cli.app, anygemm.llm; {check}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
