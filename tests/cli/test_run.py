import json
import random
import shutil
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
import zoo
from request_files import answers, questions, save_model, write_rows

from contrafuse import VCD, Engine
from contrafuse.cli import flags, main
from contrafuse.datasets.results import Manifest, read_results


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def arguments(model):
    return ["run", "--model", str(model), "--dtype", "float32", "--method", "vcd", "--max-new-tokens", "4"]


@pytest.fixture
def run(arguments, tmp_path, monkeypatch, capsys):
    """Gives the exit status and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*more, requests="requests.jsonl", output="answers.jsonl"):
        monkeypatch.setattr(sys, "argv", ["contrafuse", *arguments, requests, "-o", output, *more])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, capsys.readouterr().err

    return run


@pytest.fixture
def rows(tmp_path):
    rows = questions(tmp_path, 9)
    write_rows(tmp_path / "requests.jsonl", rows)
    return rows


@pytest.fixture
def output(tmp_path):
    return tmp_path / "answers.jsonl"


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_rows_get_the_answers_of_the_engine(run, rows, tmp_path, output):
    rows[0] |= {"answer": "gold", "prompt": "Say {0} </s> {id} now"}
    rows[1]["candidates"] = ["yes", "no"]
    write_rows(tmp_path / "requests.jsonl", rows)
    options = "--set", "alpha=2", "--system", "Be brief.", "--prompt-template", "{prompt} {{Now}}."
    assert run(*options)[0] == 0
    engine, saved = Engine(*zoo.load("llava")), list(read_results(output))
    assert [row.fields for row in saved] == rows
    for row in saved:
        asked = flags.conversation([row.fields["image"]], row.fields["prompt"] + " {Now}.", "Be brief.")
        if "candidates" in row.fields:
            choice = engine.choose(asked, ["yes", "no"], VCD(alpha=2))
            assert row.result["text"] == choice.answer
            assert row.result["scores"] == pytest.approx(choice.scores, abs=1e-4)
        else:
            reply = engine.chat(asked, VCD(alpha=2), max_new_tokens=4)
            assert (row.result["text"], row.result["token_ids"]) == (reply.text, reply.token_ids)
            assert row.result["finish_reason"] == reply.finish_reason
    stored = Manifest.read(output)
    assert (stored.settings["method"]["alpha"], stored.settings["seed"], stored.rows) == (2, 0, 9)


def test_a_sample_depends_on_the_seed_and_not_on_order_batch_or_resumption(run, rows, tmp_path, output):
    sampling = "--temperature", "2"
    run(*sampling)
    expected = answers(output)
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:4]))
    run(*sampling, "--max-batch", "1")
    assert answers(output) == expected
    write_rows(tmp_path / "reversed.jsonl", rows[::-1])
    run(*sampling, requests="reversed.jsonl", output="reversed-answers.jsonl")
    assert answers(tmp_path / "reversed-answers.jsonl") == expected[::-1]
    run(*sampling, "--seed", "1", output="other.jsonl")
    assert answers(tmp_path / "other.jsonl") != expected


def test_a_spreadsheet_gives_the_answers_of_the_clean_file(run, rows, tmp_path, output):
    lines = ["ID;Image;Question", *(f'{r["id"]};{r["image"]};"<image>\n{r["prompt"]}"\n;;' for r in rows)]
    (tmp_path / "saved.csv").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    assert run()[0] == run(requests="saved.csv", output="csv.jsonl")[0] == 0
    assert [a[1] for a in answers(tmp_path / "csv.jsonl")] == [a[1] for a in answers(output)]


def test_bad_rows_fail_alone_and_can_be_retried(run, rows, tmp_path, output):
    run(output="clean.jsonl")
    (tmp_path / "1.png").write_text("not an image")
    (tmp_path / "2.png").unlink()
    status, said = run()
    assert status == 1
    assert "3 of 9 rows answered" in said
    errors = [row.error for row in read_results(output)]
    assert errors[0] is None
    assert errors[1].startswith("line 2: image") and errors[2].startswith("line 3: there is no image file")
    questions(tmp_path, 0)
    assert run()[0] == 1
    assert run("--retry-errors")[0] == 0
    assert answers(output) == answers(tmp_path / "clean.jsonl")


def test_refusals_come_before_the_model_loads(run, rows, tmp_path, monkeypatch):
    run()
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: pytest.fail("the model loaded"))
    (tmp_path / "link.jsonl").hardlink_to(tmp_path / "requests.jsonl")
    assert run()[0] == 0
    for (status, said), cause in [
        (run("--set", "alpha=3"), "method.alpha = 1.0, not 3"),
        (run("--max-new-tokens", "5"), "max_new_tokens = 4, not 5"),
        (run("--images", ".."), 'images = ".", not ".."'),
        (run(output="link.jsonl"), "is the input"),
        (run(output="0.png"), "not a contrafuse run"),
        (run(output="nowhere/answers.jsonl"), "folder of the output"),
        (run(output="."), "not a regular file"),
        (run(requests="missing.csv"), "does not exist"),
        (run(requests="0.png", output="new.jsonl"), "not UTF-8"),
        (run("--actors", "2"), "needs --ray"),
    ]:
        assert (status, said.count("\n")) == (2, 1)
        assert cause in said


def test_the_docs_python_example_runs(model, rows, tmp_path, output, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "HuggingFaceTB").mkdir()
    (tmp_path / "HuggingFaceTB/SmolVLM-256M-Instruct").symlink_to(model)
    page = (Path(__file__).parents[2] / "docs/datasets.md").read_text(encoding="utf-8")
    exec(page.partition("```python\n")[2].partition("```")[0], {})
    assert [(row.fields, row.error) for row in read_results(output)] == [(row, None) for row in rows]


def test_another_picture_under_the_same_name_is_refused(run, rows, tmp_path):
    run()
    zoo.picture(7).save(tmp_path / "1.png")
    status, said = run()
    assert status == 2
    assert "1.png' of line 2 has changed" in said


def test_other_weights_in_the_same_folder_are_refused(run, rows, model, tmp_path, output):
    shutil.copytree(model, tmp_path / "checkpoint")
    run("--model", "checkpoint")
    output.write_bytes(output.read_bytes()[:-20])
    tuned, _ = zoo.build("llava")
    with torch.no_grad():
        tuned.get_output_embeddings().weight += 0.01
    tuned.save_pretrained(tmp_path / "checkpoint")
    status, said = run("--model", "checkpoint")
    assert status == 2
    assert "was made with weights = " in said


def test_a_url_is_fetched_only_if_allowed(run, rows, tmp_path, output):
    fetched = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            fetched.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/0.png"
            write_rows(tmp_path / "requests.jsonl", [rows[0], {**rows[0], "image": url}])
            assert (run()[0], fetched) == (1, [])
            assert (run("--allow-urls", "--retry-errors")[0], fetched) == (0, ["/0.png"])
        finally:
            server.shutdown()
    local, remote = answers(output)
    assert local[1] == remote[1]


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        ("trigger_center=100", "on 0.0% of steps"),
        ("trigger_center=-100", "on 100.0%"),
        ("trigger=always", None),
    ],
)
def test_an_unusual_trigger_rate_is_pointed_out(run, rows, setting, warning):
    status, said = run("--method", "htdc", "--set", setting)
    assert status == 0
    assert warning in said if warning else "warning" not in said


def test_a_shuffled_file_encodes_each_image_once_in_a_small_cache(run, tmp_path, output):
    rows = questions(tmp_path, 60, images=20)
    random.Random(0).shuffle(rows)
    write_rows(tmp_path / "requests.jsonl", rows)
    run("--method", "plain", "--max-batch", "1", "--cache-bytes", "100000")
    assert sum(row.result["vision_passes"] for row in read_results(output)) == 20


def test_a_killed_command_resumes_to_the_same_answers(run, arguments, tmp_path, output):
    write_rows(tmp_path / "requests.jsonl", questions(tmp_path, 150, images=30))
    command = [sys.executable, "-m", "contrafuse.cli", *arguments, "requests.jsonl", "-o", output]
    with subprocess.Popen([*command, "--max-batch", "2"]) as process:
        while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") > 2):
            time.sleep(0.005)
        process.kill()
    saved = output.read_bytes().splitlines()[:-1]
    assert 2 <= len(saved) < 149
    assert run()[0] == run(output="whole.jsonl")[0] == 0
    assert answers(output) == answers(tmp_path / "whole.jsonl")
    assert output.read_bytes().splitlines()[: len(saved)] == saved
    assert json.loads(Manifest.path(output).read_text())["format"] == 1


def test_logprobs_are_saved_for_each_token(run, rows, output):
    assert run("--logprobs", "2")[0] == 0
    for row in read_results(output):
        steps = row.result["logprobs"]
        assert len(steps) == len(row.result["token_ids"])
        assert all(step["logprob"] == step["branch_logprobs"]["main"] < 0 for step in steps)
        assert {len(step["top_logprobs"]) for step in steps} == {2}
    status, message = run()
    assert status == 2 and "logprobs = 2" in message


def test_a_run_records_its_quantisation_and_resumes_with_no_other(run, rows, output):
    assert run("--quantize", "int8")[0] == 0
    manifest = Manifest.read(output)
    assert manifest.settings["quantize"] == manifest.loaded["quantize"] == "int8"
    status, message = run()
    assert status == 2 and 'quantize = "int8", not null' in message
