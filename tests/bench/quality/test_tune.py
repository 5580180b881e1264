"""`tune`, with scripted captions and a scripted clock, so that the right outcome is known."""

import json
import random
import shutil
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path

import pytest
from typer.testing import CliRunner
from zoo import load, picture

from contrafuse import TPCD, VCD, Combined, Engine, Plain
from contrafuse.bench.cli import app
from contrafuse.bench.quality import experiment
from contrafuse.bench.quality.captions import Caption
from contrafuse.bench.quality.tuning.search import Search
from contrafuse.bench.quality.tuning.space import default_candidates, relative_cost
from contrafuse.bench.quality.vocabulary import Vocabulary
from contrafuse.cli import flags
from contrafuse.errors import InputError
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.registry import resolve

VOCABULARY = Vocabulary({name: name for name in ("cat", "dog", "bus")})
# Every image shows a cat and a dog. Plain decoding invents a bus between the two.
PLAIN, HONEST = "a cat by a bus and a dog", "a cat and a dog"
TERSE, LOOPING = "a cat", "a cat and a dog " * 9


def searched(candidates, seconds, images=200):
    """Each candidate is a text, and the share of images on which it takes the place of plain decoding's."""
    asked = []

    def caption(labels, part):
        def of(label, image):
            text, share = candidates.get(label, (PLAIN, 0))
            text = text if random.Random(f"{label} {image}").random() < share else PLAIN
            asked.append((label, image))
            return Caption.of(str(image), frozenset({"cat", "dog"}), text, VOCABULARY)

        own = range(images)[part]
        return {label: [of(label, image) for image in own] for label in labels}, len(labels) * len(own)

    search = Search(dict.fromkeys(candidates, 1.0), images, images, seconds, caption)
    winner = search.run()
    assert len(set(asked)) == len(asked) == search.spent
    return winner, search


def test_saying_less_and_looping_lose_at_once():
    winner, search = searched({"terse": (TERSE, 1), "loop": (LOOPING, 1), "good": (HONEST, 0.3)}, 1e6)
    assert search.fates == {"terse": "lost recall", "loop": "loops", "good": "winner"}
    assert [len(search.captions[label]) for label in ("terse", "loop", winner)] == [16, 16, 200]


def test_a_lone_leader_leaves_the_time_to_the_reporting_half():
    winner, search = searched({"terse": (TERSE, 1), "good": (HONEST, 0.5)}, seconds=500)
    assert winner == "good" and search.images_to_report(winner) == 200


def test_a_little_looping_is_beyond_the_limit_too():
    assert searched({"loop": (LOOPING, 0.07), "same": (PLAIN, 1)}, 1e6)[0] is None


def test_a_safe_gain_beats_a_larger_one_at_the_edge_of_a_limit():
    def caption(labels, part):
        def of(label, image):
            texts = {"safe": HONEST if image % 5 else PLAIN, "edge": HONEST if image % 17 else TERSE}
            return Caption.of(str(image), frozenset({"cat", "dog"}), texts.get(label, PLAIN), VOCABULARY)

        return {label: [of(label, image) for image in range(204)[part]] for label in labels}, 1

    search = Search({"edge": 1.0, "safe": 1.0}, 204, 204, 1e6, caption)
    assert search.run() == "safe" and search.fates["edge"] == "outranked"
    assert search.comparisons["edge"].chair.value < search.comparisons["safe"].chair.value


@pytest.mark.parametrize("seconds", [1500, 2500, 5000])
def test_the_best_of_many_wins_within_the_budget(seconds):
    candidates = {f"weak {at}": (HONEST, 0.15) for at in range(19)}
    candidates = dict([*list(candidates.items())[:9], ("best", (HONEST, 0.6)), *list(candidates.items())[9:]])
    winner, search = searched(candidates, seconds)
    assert winner == "best"
    assert 0.7 * seconds < search.spent + 2 * search.images_to_report(winner) <= seconds


def test_a_short_budget_goes_to_the_cheapest():
    def caption(labels, part):
        one = Caption.of("", frozenset({"cat"}), TERSE, VOCABULARY)
        return {label: [one] * len(range(99)[part]) for label in labels}, 100

    search = Search({str(cost): cost for cost in range(9, 0, -1)}, 99, 99, 200, caption)
    search.run()
    assert {label for label, fate in search.fates.items() if fate != "no time"} == set("1234")


@pytest.mark.parametrize("depth", [16, 30, 32, 80])
def test_the_default_candidates_fit_real_depths(depth):
    arms = default_candidates(depth)
    assert {arm.method.name for arm in arms} == {
        *["devils", "pai", "deco", "dola", "vcd", "tpcd", "htdc", "combined"]
    }
    assert min(arms, key=lambda arm: relative_cost(arm.method, depth)).method.name == "devils"


class Scripted(Engine):
    """It really decodes, and then replaces each text by that of `script`."""

    answered, stop_after = 0, None

    def script(self, method, image):
        return HONEST if isinstance(method, VCD) else TERSE if isinstance(method, TPCD) else PLAIN

    def stream(self, tasks, **options):
        tasks = list(tasks)
        for at, reply in super().stream(tasks, **options):
            if self.answered == self.stop_after:
                raise KeyboardInterrupt
            self.answered += 1
            text = self.script(tasks[at].method, tasks[at].messages[0]["content"][0]["image"].name)
            yield at, reply if isinstance(reply, Exception) else replace(reply, text=text)


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at in range(40):
        picture(at).save(f"{at}.png")
    shutil.copy("0.png", "40.png")
    rows = (json.dumps({"image": f"{at}.png", "objects": ["cat", "dog"]}) for at in range(41))
    Path("truth.jsonl").write_text("\n".join(rows))
    Path("synonyms.txt").write_text("cat\ndog\nbus\n")
    scripted = Scripted(*load("llava"))
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: scripted)
    monkeypatch.setattr(experiment, "perf_counter", count().__next__)
    return scripted


def bench(options, command="tune truth.jsonl", output="out"):
    arguments = f"{command} --synonyms synonyms.txt --max-new-tokens 1 -o {output} {options}"
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


def rows(pattern):
    return [
        json.loads(line) for path in sorted(Path().glob(pattern)) for line in path.read_text().splitlines()
    ]


def test_the_winner_is_tested_on_unseen_images_and_written(engine):
    result = bench("--method tpcd,negative,vcd --set vcd.alpha=2")
    assert "vcd beats plain decoding" in result.stdout
    assert "dropping negative: negative needs a prompt" in result.stderr
    assert resolve("out/method.json") == VCD(alpha=2)
    tuned_on = json.loads(Path("out/method.json").read_text())["tuned_on"]
    assert tuned_on["checkpoint"] == checkpoint_id(engine.model)
    assert tuned_on["held_out"]["chair_s_difference"] == [-100, -100, -100]

    search, held_out = rows("out/round-*/answers.jsonl"), rows("out/held-out/answers.jsonl")
    ours, theirs = ({row["image_sha256"] for row in half} for half in (search, held_out))
    assert (len(ours), len(theirs), ours & theirs) == (20, 20, set())
    assert {row["arm"] for row in held_out} == {"plain", "vcd"}
    assert len(list(groupby(row["image"] for row in search))) == 20
    assert tuned_on["minutes_spent"] == round(len(search + held_out) / 60, 1)

    added = bench("--method htdc --no-controls", "chair out/held-out/objects.jsonl", "out/held-out")
    assert "| htdc " in added.stdout
    assert bench("--method tpcd,negative,vcd --set vcd.alpha=2").stdout == result.stdout


def test_a_gain_on_the_search_half_alone_writes_no_method(engine):
    bench("--method vcd", output="first")
    searched = {row["image"] for row in rows("first/round-*/answers.jsonl")}

    def script(method, image):
        lucky = isinstance(method, VCD) == (image in searched)
        return HONEST if lucky and method != Plain() else PLAIN

    engine.script = script
    assert (
        "Nothing was shown to beat plain decoding. The search chose vcd" in bench("--method vcd,icd").stdout
    )
    assert not Path("out/method.json").exists()


def test_a_method_file_that_it_did_not_write_is_kept(engine):
    Path("out").mkdir()
    Path("out/method.json").write_text(text := '{"format": 1, "method": {"name": "tpcd"}}')
    with pytest.raises(InputError, match="name another output"):
        bench("--method out/method.json")
    assert Path("out/method.json").read_text() == text


def test_the_default_search_says_when_nothing_helps(engine):
    engine.script = lambda method, image: PLAIN
    assert "Nothing beats plain decoding" in bench("--limit 4").stdout
    assert not {"method.json", "held-out"} & {path.name for path in Path("out").iterdir()}


def test_it_resumes_to_the_same_result_and_refuses_another_search(engine):
    options = "--method vcd,tpcd,icd --minutes 3"
    whole, total = bench(options, output="whole").stdout, engine.answered
    engine.answered, engine.stop_after = 0, 30
    assert bench(options).exit_code == 130
    engine.stop_after = None
    assert bench(options).stdout == whole.replace("whole/", "out/")
    assert engine.answered == total + 4  # The four methods are checked again.
    with pytest.raises(InputError, match=r"minutes = 3\.0, not 4"):
        bench("--method vcd,tpcd,icd --minutes 4")
    Path("synonyms.txt").write_text("cat\ndog\nbus, coach\n")
    with pytest.raises(InputError, match="labels_sha256"):
        bench(options)


def test_a_nested_method_gets_each_images_noise_seed(engine):
    seen = []
    engine.script = lambda method, image: seen.append(method) or PLAIN
    bench("--method combined --no-controls --limit 3", "chair truth.jsonl")
    assert len({method.contrast.noise_seed for method in seen if isinstance(method, Combined)}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--minutes 0", "above 0"),
        ("--minutes nan", "above 0"),
        ("--limit 3", "at least 4"),
        ("--method plain", "only plain decoding"),
        ("--set vcd.alpha=1", "add --method vcd"),
        ("--images elsewhere", "cannot read the image"),
    ],
)
def test_faults_come_before_the_model_loads(engine, monkeypatch, options, message):
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: pytest.fail("the model loaded"))
    with pytest.raises(InputError, match=message):
        bench(options)
