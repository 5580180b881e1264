"""The real command on a local Ray. Each test starts its own, and so takes a while."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from request_files import answers, questions, write_rows

from contrafuse import InputError
from contrafuse.datasets.results import read_results
from contrafuse.integrations.ray_data import Actors, _shards
from contrafuse.integrations.ray_session import connected

# Leaves a mark for each request in each process, which shows who answered.
MARKING = """
import os, pathlib
from contrafuse import VCD

class Marking(VCD):
    def plan(self, context):
        with pathlib.Path(__file__).with_name(f"{os.getpid()}.marks").open("a") as file:
            file.write(".")
        return super().plan(context)

class Crashing(Marking):
    def plan(self, context):
        super().plan(context)
        os._exit(1)
"""


@pytest.fixture
def start(model, tmp_path):
    (tmp_path / "marking.py").write_text(MARKING)
    rows = questions(tmp_path, 600, images=100)
    (tmp_path / "7.png").write_text("not an image")
    (tmp_path / "8.png").unlink()
    write_rows(tmp_path / "requests.jsonl", rows)
    started = []

    def start(output, *more):
        command = [sys.executable, "-m", "contrafuse.cli", "run", "requests.jsonl", "-o", output]
        options = ["--model", model, "--dtype", "float32", "--device", "cpu", "--method", "marking:Marking"]
        options += ["--max-new-tokens", "4", "--temperature", "1", *more]
        started.append(
            subprocess.Popen([*command, *options], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate()


def test_two_actors_give_the_answers_of_one_process_though_one_is_killed(start, tmp_path):
    assert start("single.jsonl").wait(200) == 1
    next(tmp_path.glob("*.marks")).unlink()
    # Ray takes over a run that a single process began.
    output = tmp_path / "ray.jsonl"
    begun = b"".join((tmp_path / "single.jsonl").read_bytes().splitlines(keepends=True)[:5])
    output.write_bytes(begun)
    (tmp_path / "ray.jsonl.run.json").write_bytes((tmp_path / "single.jsonl.run.json").read_bytes())

    process = start(output, "--ray", "--actors", "2")
    while process.poll() is None and len(marks := list(tmp_path.glob("*.marks"))) < 2:
        time.sleep(0.01)
    assert process.poll() is None, process.stderr.read()
    os.kill(int(marks[0].stem), signal.SIGKILL)
    said = process.communicate(timeout=300)[1]

    assert process.returncode == 1, said
    assert "588 of 600 rows answered" in said
    assert output.read_bytes().startswith(begun)
    assert answers(output) == answers(tmp_path / "single.jsonl")
    # An image and its noised copy went through one actor's vision tower, once.
    passes = Counter()
    for row in list(read_results(output))[5:]:
        passes[row.fields["image"]] += row.result.get("vision_passes", 0)
    assert max(passes.values()) == 2


def test_a_shard_that_kills_every_actor_ends_the_run(start, tmp_path):
    process = start("ray.jsonl", "--ray", "--method", "marking:Crashing")
    said = process.communicate(timeout=300)[1]
    assert process.returncode == 2
    assert said.splitlines()[-1].startswith("error: Ray's actors keep dying"), said
    assert len(list(tmp_path.glob("*.marks"))) > 1, "it was never retried"
    assert "RayDeprecationWarning" not in said


def test_the_address_local_gets_the_private_instance(monkeypatch):
    """With a stand-in for Ray, since a bare start asks cloud providers' addresses where it runs."""
    ray, homes = MagicMock(), []
    ray.is_initialized.return_value = False
    ray.init.side_effect = lambda *_, **__: homes.extend(path.name for path in Path.home().iterdir())
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setitem(sys.modules, "ray.data", ray.data)
    with connected("local"):
        assert homes == ["ray_bootstrap_config.yaml"]


def test_a_model_that_does_not_load_is_one_line(start, tmp_path):
    (tmp_path / "empty").mkdir()
    process = start("ray.jsonl", "--ray", "--model", "empty")
    said = process.communicate(timeout=200)[1]
    assert process.returncode == 2
    assert said.splitlines()[-1].startswith("error: cannot load"), said
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("nodes", "settings", "expected"),
    [
        ([{"CPU": 8}], {}, (1, 8, 0)),
        ([{"CPU": 8}, {"CPU": 8}], {"count": 3}, (3, 4, 0)),
        ([{}, {"CPU": 16, "GPU": 2}, {"CPU": 32, "GPU": 8}], {}, (10, 4, 1)),
        ([{"CPU": 16, "GPU": 2}], {"loading": {"device": "cpu"}}, (1, 16, 0)),
    ],
)
def test_actors_share_the_machines(nodes, settings, expected):
    assert Actors(**{"model": "", "loading": {}, "options": {}, **settings})._share(nodes) == expected


def test_more_actors_than_room_are_refused():
    with pytest.raises(InputError, match="3 actors need a GPU each, but Ray has 2"):
        Actors("", {}, {}, count=3)._share([{"CPU": 16, "GPU": 2}])


def test_shards_hold_whole_groups():
    groups = [[(6 * image + n, None) for n in range(6)] for image in range(500)]
    shards = list(_shards(groups, 2))
    assert [group for shard in shards for group in shard] == groups
    assert (len(shards[0]), max(map(len, shards))) == (2, 22)
