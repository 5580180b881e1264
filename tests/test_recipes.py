"""Every block of docs/recipes.md, in order, on a tiny model that has the name of the one on the Hub."""

import csv
import json
import re
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import zoo
from servers import serving
from typer.testing import CliRunner

from contrafuse import cli
from contrafuse.bench import cli as bench_cli
from contrafuse.datasets.results import read_results

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTOS = 32


@pytest.fixture(autouse=True)
def folder(tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path(MODEL).parent.mkdir()
    Path(MODEL).symlink_to(tiny_checkpoint)
    Path("photos").mkdir()
    zoo.picture(0).save("photo.jpg")
    for seed in range(PHOTOS):
        zoo.picture(seed).save(f"photos/{seed}.png")
    rows = (json.dumps({"image": f"{seed}.png", "objects": ["dog"]}) for seed in range(PHOTOS))
    Path("objects.jsonl").write_text("\n".join(rows))
    Path("synonyms.txt").write_text("dog, puppy\nbench\n")
    yield
    sys.modules.pop("mine", None)


def run(line):
    """Answers are cut short, and so is the search."""
    program, *words = shlex.split(line)
    words += ["--max-new-tokens", "2", *(["--minutes", "0.01"] if words[0] == "tune" else [])]
    app = {"contrafuse": cli.app, "contrafuse-bench": bench_cli.app}[program]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_the_recipes_run(tmp_path):
    names, port = {"__name__": __name__}, 8000
    with ExitStack() as stack:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL):
            if block.startswith("contrafuse serve"):
                port = stack.enter_context(serving(MODEL, tmp_path, *shlex.split(block)[2:])).port
            elif language == "sh":
                for line in block.splitlines():
                    run(line)
            elif block.startswith("# mine.py"):
                Path("mine.py").write_text(block)
            else:
                exec(block.replace(":8000/", f":{port}/"), names)
    assert [row.error for row in read_results(Path("captions.jsonl"))] == [None] * PHOTOS
    assert len(list(csv.reader(Path("captions.csv").read_text("utf-8-sig").splitlines(True)))) == 1 + PHOTOS
    assert names["completion"].contrafuse["method"]["name"] == "vcd"
    assert Path("tuning/report.md").exists() and "irror" in Path("paper/tables.tex").read_text()
