import io
import json
import sys
from contextlib import ExitStack, redirect_stdout

import pytest
import torch
import typer
import zoo
from PIL import Image

import contrafuse as cf
from contrafuse import cli
from contrafuse.cli.ask import Printer
from contrafuse.runtime.detokenizer import Detokenizer, Spelling

QUESTION = "What is in the {picture}?"


@pytest.fixture
def command(tiny_checkpoint, tmp_path, monkeypatch, capsys):
    """Runs `contrafuse` in a folder with a photo, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    zoo.picture(0).save("photo é.png")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", ["contrafuse", name, "--model", str(tiny_checkpoint), *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def wanted(tiny_checkpoint):
    """From the same folder: in transformers 5.17, a processor that was saved can make other pixels."""
    engine, messages = cf.Engine.from_pretrained(tiny_checkpoint), zoo.conversation(QUESTION, zoo.picture(0))
    return lambda method, tokens: engine.chat(messages, method, max_new_tokens=tokens)


def test_json_holds_the_reply_of_chat(command, wanted):
    status, out, _ = command(
        "ask",
        "photo é.png",
        QUESTION,
        "--method",
        "tpcd",
        "--set",
        "alpha=1.5",
        "--max-new-tokens",
        "9",
        "--json",
    )
    reply, printed = wanted(cf.TPCD(1.5), 9), json.loads(out)
    assert (status, printed["text"], printed["token_ids"]) == (0, reply.text, reply.token_ids)
    assert (printed["method"]["alpha"], len(printed["steps"]), printed["stats"]["vision_passes"]) == (
        1.5,
        9,
        1,
    )


def test_the_answer_is_followed_by_changes_and_timings(command, wanted):
    status, out, err = command(
        "ask", "photo é.png", QUESTION, "--set", "trigger_center=0", "--max-new-tokens", "12"
    )
    reply = wanted(cf.HTDC(trigger_center=0), 12)
    assert (status, out.strip()) == (0, cli.console.printable(reply.text))
    changes, timings = err.splitlines()[-2:]
    count = sum(step.token_id != step.plain_token_id for step in reply.steps)
    assert (
        changes.startswith("changed: ")
        and f"12 contrasted, {count} changed" in timings
        and "ms a token" in timings
    )


def test_streaming_marks_changes_and_keeps_text_as_text(monkeypatch):
    tokenizer, shown = zoo.load("idefics3")[1].tokenizer, []
    monkeypatch.setattr(typer, "echo", lambda text, nl: shown.append(text))
    printer, texts = Printer(ExitStack()), Detokenizer(tokenizer)
    for words, is_changed in ((" 是 [red]\x1b[2J", False), (" image", True), (".", False)):
        for token in tokenizer.encode(words, add_special_tokens=False):
            printer.show(
                cf.Step(token, token + is_changed, True, 1.0, None, texts.add(token, last=False).text)
            )
    assert "".join(shown) == "是 [red]\\x1b[2J " + typer.style("image", fg="yellow", underline=True) + "."


def test_a_method_from_a_module_in_the_working_folder(command, tmp_path):
    source = "import contrafuse as cf\nclass Mine(cf.VCD):\n    name = 'mine'\n"
    (tmp_path / "my_contrasts.py").write_text(source)
    status, out, _ = command(
        "ask", "photo é.png", QUESTION, "--method", "my_contrasts:Mine", "--max-new-tokens", "2", "--json"
    )
    assert (status, json.loads(out)["method"]["name"]) == (0, "my_contrasts:Mine")


def test_trace_is_plotted_whatever_the_tokens_spell(command, monkeypatch):
    monkeypatch.setattr(type(zoo.load("idefics3")[1].tokenizer), "decode", lambda *a, **k: r"$\oops{$")
    status, _, _ = command(
        "ask",
        "photo é.png",
        "",
        "--set",
        "trigger_center=0",
        "--set",
        "lambda_x=0",
        "--max-new-tokens",
        "8",
        "--trace",
        "t.png",
    )
    assert status == 0 and min(Image.open("t.png").size) > 500


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gone.jpg", "What?"], "'gone.jpg': No such file"),
        (["gone.jpg"] * 257 + ["What?"], "257 images; the limit is 256"),
        (["broken.jpg", "What?"], "'broken.jpg' is not in an image format"),
        (["photo é.png", "What?", "--method", "opera"], "unknown method 'opera'"),
        (["photo é.png", "What?", "--set", "alpha=1"], "htdc has no parameter 'alpha'"),
        (["photo é.png", "What?", "--set", "momentum=2"], "momentum must be"),
        (["photo é.png", "What?", "--colour"], "No such option"),
        (["photo é.png", "What?", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["photo é.png", "What?", "--dtype", "int4"], "unknown dtype"),
        (["photo é.png", "What?", "--device", "abacus"], "cannot use the device"),
        (["photo é.png", "What?", "--backend", "fast"], "unknown backend"),
        (["photo é.png", "What?", "--model", "."], "cannot load '.'"),
        (["photo é.png", "q z " * 3000], "context holds"),
        (["photo é.png", "What?", "--method", "vcd", "--trace", "t.png"], "needs the method htdc"),
        (["photo é.png", "What?", "--trace", "t.bmp"], "cannot tell the format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_one_line(command, tmp_path, arguments, cause):
    (tmp_path / "broken.jpg").write_text("not a picture")
    status, out, err = command("ask", *arguments)
    assert (status, out) == (2, "")
    assert (
        err.splitlines()[-1].startswith("error: ")
        and cause in err.splitlines()[-1]
        and "Traceback" not in err
    )


def test_calibrate(command, wanted, tmp_path):
    (tmp_path / "requests.csv").write_text(f"image,prompt\nphoto é.png,{QUESTION}\n", encoding="utf-8")
    status, out, _ = command("calibrate", "requests.csv", "--rate", "0.2", "--max-new-tokens", "20")
    centre = float(out.removeprefix("--set trigger_center="))
    reply = wanted(cf.HTDC(trigger_center=centre, lambda_v=0, lambda_x=0), 20)
    assert (status, reply.stats.trigger_rate) == (0, 0.2)
    (tmp_path / "requests.csv").write_text("image,prompt\ngone.png,What?\n")
    assert "line 2: there is no image file" in command("calibrate", "requests.csv")[2]
    (tmp_path / "requests.csv").write_text("image,prompt\n")
    assert "requests.csv has no rows" in command("calibrate", "requests.csv", "--model", "unloadable")[2]


def test_an_answer_that_the_locale_cannot_spell_is_escaped(command, monkeypatch):
    monkeypatch.setattr(Detokenizer, "add", lambda *_, **__: Spelling("猫"))
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as out:
        status, _, _ = command("ask", "photo é.png", "What?", "--max-new-tokens", "2")
    assert (status, out.buffer.getvalue()) == (0, b"\\u732b\\u732b\n")


def test_a_full_device_is_one_line(command, monkeypatch):
    def load(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.\nSee the documentation.")

    monkeypatch.setattr(cf.Engine, "from_pretrained", load)
    status, _, err = command("ask", "photo é.png", "What?")
    assert (status, err.count("\n")) == (2, 1) and err.startswith("error: CUDA out of memory; use a smaller")


def test_logprobs_come_with_the_json(command):
    asked = "ask", "photo é.png", QUESTION, "--method", "plain", "--max-new-tokens", "2", "--logprobs", "3"
    for step in json.loads(command(*asked, "--json")[1])["steps"]:
        assert next(iter(step["top_logprobs"].items())) == (str(step["token_id"]), step["logprob"])
        assert len(step["top_logprobs"]) == 3
    status, _, error = command(*asked)
    assert status == 2 and "--logprobs needs --json" in error
