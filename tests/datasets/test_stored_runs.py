"""Runs that commit 6e795f6 stored go on as they began, under the command line that began them."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from request_files import answers

import contrafuse as cf
from contrafuse import cli
from contrafuse.bench import cli as bench_cli
from contrafuse.cli import flags
from contrafuse.datasets.requests import Requests
from contrafuse.datasets.results import Manifest
from contrafuse.datasets.running import run
from contrafuse.methods.defaults import with_defaults
from contrafuse.methods.registry import describe

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")

STORED = Path(__file__).parent / "stored_by_6e795f6"
COMMANDS = json.loads((STORED / "commands.json").read_text())
BENCHMARKS = ["pope", "chair", "tone"]


@pytest.fixture(autouse=True)
def command(tmp_path, monkeypatch, capsys):
    """Runs an output's command in a copy of the stored folder, and gives the status and standard error."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(name, *more, output=None):
        model = ["--model", "model", "--dtype", "float32", "--max-new-tokens", "4"]
        monkeypatch.setattr(sys, "argv", ["", *COMMANDS[name].split(), "-o", output or name, *model, *more])
        with pytest.raises(SystemExit) as stopped:
            (bench_cli if name in BENCHMARKS else cli).main()
        return stopped.value.code or 0, capsys.readouterr().err

    yield command
    sys.modules.pop("mine", None)


def keep_one_row(output):
    Path(output).write_bytes((STORED / output).read_bytes().splitlines(keepends=True)[0])


def figures(report):
    """The first table's cells, by row, heading and the heading before, since several headings are a Δ."""
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in report.split("\n\n")[2].splitlines()
    )
    names = [header[at - 1] + name if name.startswith("Δ") else name for at, name in enumerate(header)]
    return {(row[0], name): cell for row in rows for name, cell in zip(names, row, strict=True)}


def assert_same_answers(output, stored=None):
    # A random trigger now draws other numbers.
    ours, theirs = (
        [row for row in answers(path) if "random trigger" not in row[0].get("arm", "")]
        for path in (Path(output), STORED / (stored or output))
    )
    assert ours == theirs


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in BENCHMARKS])
def test_a_run_resumes_with_its_own_defaults_again_and_again(command, name):
    assert command(name)[0] == 0
    assert Path(name).read_bytes() == (STORED / name).read_bytes()
    keep_one_row(name)
    assert command(name)[0] == 0
    assert_same_answers(name)


def test_an_interrupted_run_keeps_its_journal(command):
    journalled = Path("stopped.jsonl.journal").read_bytes().splitlines()
    assert command("tpcd.jsonl", output="stopped.jsonl")[0] == 0
    assert_same_answers("stopped.jsonl", "tpcd.jsonl")
    assert {entry.partition(b" ")[2] for entry in journalled} < {
        *Path("stopped.jsonl").read_bytes().splitlines()
    }


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("tpcd.jsonl", "beta=0.1", "method.beta = 0.0, not 0.1"),
        ("tpcd.jsonl", f"safe={cf.TPCD.safe}", "method.safe = "),
        ("gated.jsonl", "tpcd.beta=0.1", "method.tpcd.beta = 0.0, not 0.1"),
        ("htdc.jsonl", "beta=0.1", "method.beta = 0.0, not 0.1"),
        ("pai.jsonl", "boost=0.5", "method.boost = 0.0, not 0.5"),
        ("pope", "tpcd.beta=0.1", "arms.tpcd.method.beta = 0.0, not 0.1"),
    ],
)
def test_a_value_that_is_set_differently_is_refused(command, name, setting, cause):
    status, said = command(name, "--set", setting)
    assert status == 2
    assert cause in said


def test_a_new_run_has_todays_defaults_and_keeps_what_was_set(command):
    output = Path("tpcd.jsonl")
    output.unlink()
    assert command("tpcd.jsonl")[0] == command("tpcd.jsonl")[0] == 0
    assert Manifest.read(output).settings["method"] == describe(cf.TPCD())
    assert answers(output) != answers(STORED / output)
    assert command("tpcd.jsonl", "--set", "beta=0", output="paper.jsonl")[0] == 0
    assert "method.beta = 0, not 0.1" in command("tpcd.jsonl", output="paper.jsonl")[1]


def test_the_stored_pai_run_can_tell_that_a_new_one_boosts(command):
    assert command("pai.jsonl", output="boosted.jsonl")[0] == 0
    assert answers(Path("boosted.jsonl")) != answers(STORED / "pai.jsonl")


def test_edited_code_is_refused_once_the_run_has_a_digest(command):
    assert command("mine.jsonl")[0] == 0
    del sys.modules["mine"]
    with Path("mine.py").open("a") as file:
        file.write("\n    def plan(self, context):\n        return cf.Plan()\n")
    status, said = command("mine.jsonl")
    assert status == 2
    assert "other code for method" in said


def test_edited_code_is_refused_in_a_benchmark_folder(command):
    mine = "--method", "mine:Mine", "--no-controls"
    assert command("chair", *mine, output="new")[0] == command("chair", *mine, output="new")[0] == 0
    del sys.modules["mine"]
    with Path("mine.py").open("a") as file:
        file.write("\n    def plan(self, context):\n        return cf.Plan()\n")
    status, said = command("chair", *mine, output="new")
    assert status == 2
    assert "other code for arms.mine:Mine.method" in said


def test_a_program_that_names_its_method_resumes():
    keep_one_row("python.jsonl")
    run(
        lambda: cf.Engine.from_pretrained("model", dtype="float32"),
        lambda: Requests(images=Path(), method="tpcd").items(Path("requests.jsonl")),
        {"model": "model", "method": "tpcd"},
        Path("python.jsonl"),
        options={"max_new_tokens": 4},
    )
    assert_same_answers("python.jsonl")


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_benchmark_rescores_to_the_same_report(command, name, monkeypatch):
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: pytest.fail("the model loaded"))
    Path(name, "report.md").unlink()
    assert command(name, "--rescore")[0] == 0
    ours, theirs = ((folder / name / "report.md").read_text() for folder in (Path(), STORED))
    if name == "chair":  # Its report has gained columns and rows.
        assert figures(ours).items() > figures(theirs).items()
        assert ours.partition("|")[0] == theirs.partition("|")[0]
    else:
        assert ours == theirs
    methods = [arm["method"] for arm in json.loads(Path(name, "summary.json").read_text())["arms"].values()]
    assert {method["beta"] for method in methods if method["name"] == "tpcd"} == {0}


@pytest.mark.parametrize("output", [*(f"{name}/answers.jsonl" for name in BENCHMARKS), "pope/matched.jsonl"])
def test_a_benchmark_resumes_with_its_own_defaults_and_controls(command, output):
    if output == "pope/answers.jsonl":
        Path("pope/matched.jsonl").unlink()  # That stage begins only once the first is complete.
    keep_one_row(output)
    assert command(Path(output).parent.name)[0] == 0
    assert_same_answers(output)


def test_a_method_that_joins_an_old_folder_has_todays_defaults(command):
    assert command("pope", "--method", "pai")[0] == command("pope", "--method", "pai")[0] == 0
    assert Path("pope/answers.jsonl").read_bytes() == (STORED / "pope/answers.jsonl").read_bytes()
    arms = json.loads(Path("pope/summary.json").read_text())["arms"]
    assert (arms["pai"]["method"], arms["tpcd"]["method"]["beta"]) == (describe(cf.PAI()), 0)


def test_only_inherited_defaults_go_back():
    @dataclass(frozen=True)
    class Masked(cf.TPCD):
        beta: float = 0.1

    assert with_defaults(Masked(), 1).beta == 0.1
    assert with_defaults(cf.TPCD(safe="Own."), 1) == cf.TPCD(safe="Own.", beta=0)
    assert [with_defaults(method, 1) for method in (cf.Pressure(), cf.VCD())] == [cf.Pressure(), cf.VCD()]
