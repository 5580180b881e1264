"""The benchmark of whole processes, with a stand-in for llama.cpp that reports times of our choosing."""

import json
import sys

import pytest
import zoo
from typer.testing import CliRunner

from contrafuse import InputError
from contrafuse.bench.cli import app
from contrafuse.bench.latency import shell
from contrafuse.bench.latency.process import timed

PROGRAM = """
import sys
def after(flag):
    return sys.argv[sys.argv.index(flag) + 1]
decoder, tower = (open(after(flag)).read() for flag in ("-m", "--mmproj"))
tile_ms = (2 if after("-fa") == "on" else 1) * (300 if tower == "f16" else 400)
decoding_ms = int(after("-n")) * (10.5 if decoder == "q8_0" else 20)
print(f"image slice encoded in {tile_ms} ms\\n" * 2, file=sys.stderr)
print(f"load time = 9000.00 ms\\nprompt eval time = {2 * tile_ms + 50} ms / 9 tokens", file=sys.stderr)
print(f"     eval time = {decoding_ms} ms / 4 runs   (  {decoding_ms / 4} ms per token)", file=sys.stderr)
print(f"total time =  {9000 + 2 * tile_ms + 50 + decoding_ms} ms / 13 tokens", file=sys.stderr)
"""
CONVERTER = "import sys; open(sys.argv[5], 'w').write(sys.argv[3])"


def command(*arguments):
    return CliRunner().invoke(app, ["shell", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def photo(tmp_path):
    zoo.picture().save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_llama_cpp_gets_its_best_type_for_each_part_and_as_many_tokens(
    tiny_checkpoint, photo, tmp_path, monkeypatch
):
    program = tmp_path / "build/bin/llama-mtmd-cli"
    program.parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\n{PROGRAM}")
    program.chmod(0o755)
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER)
    asked = []

    def once(words):
        """Only the first of our processes really runs, since each takes seconds to start."""
        asked.append((words, asked[0][1] if asked else timed(words)))
        return asked[-1][1]

    monkeypatch.setattr(shell, "timed", once)
    options = ["--model", tiny_checkpoint, "--method", "vcd", "--max-new-tokens", 4, "--rounds", 1]
    printed = command(photo, *options, "--llama-cpp", tmp_path, "-o", tmp_path / "out.json")
    assert "llama.cpp: q8_0 decoder, f16 tower, flash attention off" in printed
    assert ["int8" in words for words, _ in asked] == [False, False, True]
    stored = (tmp_path / "out.json").read_text()
    ours, _, peer = json.loads(stored)["rows"]
    assert (ours["tokens"], peer["tokens"], peer["tower_s"], peer["request_s"]) == (4, 4, 0.6, 0.692)
    assert peer["token_ms"] == 10.5 and 0 < 3 * ours["token_ms"] < 1e3 * ours["request_s"]
    assert ours["tower_s"] < ours["request_s"] < ours["shell_s"] and str(tmp_path.parent) not in stored


def test_a_wrong_folder_or_method_is_refused_before_anything_runs(photo, tmp_path):
    with pytest.raises(InputError, match=r"has no convert_hf_to_gguf\.py"):
        command(photo, "--llama-cpp", tmp_path, "-o", tmp_path / "out.json")
    with pytest.raises(InputError, match="unknown method"):
        command(photo, "--method", "vdc", "-o", tmp_path / "out.json")
    with pytest.raises(InputError, match="ended with status 1: gone"):
        timed([sys.executable, "-c", "raise SystemExit('gone')"])
