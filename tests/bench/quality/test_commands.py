"""The four commands from end to end, on a tiny model."""

import json
import shutil
from itertools import groupby
from pathlib import Path

import pytest
from typer.testing import CliRunner
from zoo import conversation, htdc_for, load, picture

from contrafuse import VCD, Engine
from contrafuse.bench.cli import app
from contrafuse.cli import flags
from contrafuse.datasets.requests import row_seed
from contrafuse.errors import InputError
from contrafuse.methods import tuned
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.method_file import MethodFile
from contrafuse.methods.registry import describe

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")

HESITANT = f"--set htdc.trigger_center={htdc_for('llava').trigger_center}"
QUESTIONS = [
    (f"{at}.png", f"Is there a {name}?", name == "cat") for name in ("cat", "dog") for at in range(3)
]


@pytest.fixture(autouse=True)
def loads(tmp_path, monkeypatch):
    """Works in a folder of small data files, and lists the models that were loaded."""
    monkeypatch.chdir(tmp_path)
    for at in range(3):
        picture(at).save(f"{at}.png")
    rows = [
        {"image": image, "text": text, "label": "yes" if truth else "no"} for image, text, truth in QUESTIONS
    ]
    Path("pope.json").write_text("\n".join(map(json.dumps, rows)))
    Path("count.txt").write_text("\n".join("\t".join(row.values()) for row in rows))
    names = []

    def load_engine(model, **settings):
        names.append(model)
        return Engine(*load("llava"))

    monkeypatch.setattr(flags, "load_engine", load_engine)
    return names


def bench(command, output="out"):
    """The rows of each table."""
    result = CliRunner().invoke(app, [*command.split(), "-o", output], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.stdout == Path(output, "report.md").read_text()
    assert Path(output, "plot.png").stat().st_size
    return [table["rows"] for table in json.loads(Path(output, "summary.json").read_text())["tables"]]


def saved(name="answers"):
    return [json.loads(line) for line in Path(f"out/{name}.jsonl").read_text().splitlines()]


def test_pope_with_every_control(loads):
    main, alone, signal = bench(f"pope pope.json --method htdc,vcd {HESITANT} --max-new-tokens 3 --pressure")
    htdc = ["matched yes-bias", "mask alone", "noised probe alone", "null-query probe alone", "always on"]
    assert list(main) == [
        *("plain", "htdc"),
        *(f"htdc / {name}" for name in [*htdc, "margin trigger", "random trigger"]),
        *("vcd", "vcd / matched yes-bias", "vcd / mask alone"),
    ]
    assert (list(alone), len(signal), len(loads)) == (["safe", "pressure"], 1, 1)
    assert main["vcd / matched yes-bias"]["Yes-rate"]["count"] == main["vcd"]["Yes-rate"]["count"]

    rows = saved()
    assert [image for image, _ in groupby(row["image"] for row in rows)] == ["0.png", "1.png", "2.png"]
    texts = {arm: [row["contrafuse"]["text"] for row in rows if row["arm"] == arm] for arm in main}
    assert texts["plain"] == texts["vcd / mask alone"] == texts["htdc / mask alone"] != texts["vcd"]
    row = next(row for row in rows if row["arm"] == "vcd" and row["image"] == "1.png")
    method, messages = VCD(noise_seed=row_seed(0, "1.png")), conversation(row["query"], "1.png")
    assert Engine(*load("llava")).chat(messages, method, max_new_tokens=3).text == row["contrafuse"]["text"]


def test_choices_and_a_margin_trigger_at_the_same_rate():
    totals, by_task = bench(f"mme count.txt --choose {HESITANT}")
    assert (
        0 < totals["htdc"]["Triggered"]["count"] == totals["htdc / margin trigger"]["Triggered"]["count"] < 6
    )
    assert totals["htdc"]["Total"]["value"] == by_task["htdc"]["count"]["value"]
    assert {row["contrafuse"]["text"] for row in saved()} <= {"yes", "no"}


def test_resuming_and_rescoring(loads):
    command = "pope pope.json --method vcd --choose --no-controls"
    first, whole = bench(command), Path("out/answers.jsonl").read_bytes()
    Path("out/answers.jsonl").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match="finish the run"):
        bench("pope pope.json --rescore")
    assert bench(command) == first
    with pytest.raises(InputError, match="was made with"):
        bench(f"{command} --set vcd.alpha=2")
    picture(9).save("0.png")
    with pytest.raises(InputError, match="another input"):
        bench(command)

    Path("0.png").unlink()
    Path("pope.json").write_text(Path("pope.json").read_text().replace('"no"', '"YES"'))
    (rows,) = bench("pope pope.json --rescore")
    assert rows["vcd"]["Accuracy"]["count"] == first[0]["vcd"]["Yes-rate"]["count"]
    assert len(loads) == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pope pope.json", r"pope\.json, line 3: cannot read the image '2\.png'"),
        ("mme count.txt", r"count\.txt, line 3: cannot read the image"),
        ("pope pope.json --choose --method tpcd-gated", "drop --choose"),
        ("pope pope.json --prompt-template Hello", "must contain {prompt}"),
        ("pope pope.json --rescore", "holds no saved answers"),
        ("tone", "give either"),
        ("tone pope.json", "pass --prompts"),
    ],
)
def test_faults_come_before_the_model_loads(command, message, loads):
    Path("2.png").unlink()
    with pytest.raises(InputError, match=message):
        bench(command)
    assert not loads


def test_tone_matters_with_own_positives():
    Path("07_scene").mkdir()
    shutil.copy("0.png", "07_scene/07_scene_001.png")
    items = [{"image_file": "07_scene/07_scene_001.png", "absent_object": "cup"}]
    tones = {group: {"1": "A {obj}?", "5": "The {obj}!"} for group in ("text", "time", "object")}
    Path("items.json").write_text(json.dumps({"items": items}))
    Path("prompts.json").write_text(json.dumps({"prompts": tones, "object_answer_constraint": "Be brief."}))
    Path("own.csv").write_text("image,task,target\n1.png,object,hat\n")
    main, *_ = bench("tone items.json --prompts prompts.json --positives own.csv --max-new-tokens 2")
    assert {row["query"] for row in saved()} == {"A cup?\n\nBe brief.", "A hat?\n\nBe brief."}
    assert {row["arm"] for row in saved()} == {"plain", "pressure", "safe", "tpcd"}
    assert main["tpcd + answer gate"]["Commits"]["of"] == main["plain"]["Positive accuracy"]["of"] == 1


def test_tone_runs_the_papers_tpcd_unless_told_otherwise():
    def betas(output, options=""):
        bench(f"tone --drawn 1 --method tpcd,tpcd-gated --limit 1 --max-new-tokens 1 {options}", output)
        arms = json.loads(Path(output, "summary.json").read_text())["arms"]
        return arms["tpcd"]["method"]["beta"], arms["tpcd-gated"]["method"]["tpcd"]["beta"]

    assert betas("paper") == (0, 0)
    assert betas("masked", "--set tpcd.beta=0.2") == (0.2, 0)


def test_chair_swept_and_sampled():
    Path("synonyms.txt").write_text("cat, kitten\ndog\n")
    Path("truth.jsonl").write_text(
        "\n".join(json.dumps({"image": f"{at}.png", "objects": ["cat"]}) for at in range(3))
    )
    rows, _ = bench(
        "chair truth.jsonl --synonyms synonyms.txt --sweep vcd.beta=0,1 --temperature 2 "
        "--limit 2 --max-new-tokens 4"
    )
    assert list(rows)[:3] == ["plain", "plain / greedy", "vcd beta=0"]
    assert rows["plain"]["CHAIR_s"]["of"] == 2
    arms = ("plain", "plain / greedy", "vcd beta=1 / mask alone")
    sampled, greedy, masked = (
        [r["contrafuse"]["text"] for r in saved() + saved("greedy") if r["arm"] == a] for a in arms
    )
    assert sampled != greedy == masked


def test_methods_and_captions_join_a_folder(loads, monkeypatch):
    Path("synonyms.txt").write_text("cat\ndog\n")
    rows = [{"image": f"{at}.png", "objects": ["cat"], "caption": "A cat and a dog."} for at in range(3)]
    Path("truth.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = "chair truth.jsonl --synonyms synonyms.txt --max-new-tokens 3"
    first, _ = bench(f"{command} --method vcd")
    before = Path("out/answers.jsonl").read_bytes()

    both, _ = bench(f"{command} --method htdc {HESITANT}")
    assert first.items() < both.items()
    assert {"htdc / plain at its recall", "htdc / margin trigger"} < both.keys()
    assert all(row["arm"].startswith(("htdc", "margins")) for row in saved("added-1"))
    assert Path("out/answers.jsonl").read_bytes() == before
    assert bench(f"{command} --method vcd")[0] == both
    assert len(loads) == 2

    Path("out/added-1.jsonl").write_text(Path("out/added-1.jsonl").read_text()[:-9])
    assert bench(f"{command} --method vcd")[0] == both
    scored, matched = bench(f"{command} --rescore --answers theirs=truth.jsonl")
    assert [scored["theirs"][name]["value"] for name in ("CHAIR_s", "Recall", "F1")] == [100, 100, 66.6667]
    assert list(matched) == ["vcd", "htdc", "theirs"]
    assert all("theirs" in Path("out", name).read_text("utf-8") for name in ("tables.csv", "tables.tex"))

    with pytest.raises(InputError, match="max_new_tokens = 3, not 4"):
        bench(f"{command} --method icd --max-new-tokens 4")
    with pytest.raises(InputError, match="deleting that file drops its methods"):
        bench(f"{command} --method negative")
    Path("out/added-2.jsonl").unlink()
    shutil.copytree("out", "other")
    Path("other/added-1.jsonl").unlink()
    with pytest.raises(InputError, match="has been replaced"):
        bench(f"{command} --method htdc --set htdc.trigger_center=-9", "other")
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: Engine(*load("idefics3")))
    with pytest.raises(InputError, match="was made with weights"):
        bench(f"{command} --method icd")
    assert bench(f"{command} --rescore")[0] == both


def test_a_folder_records_what_tuned_stood_for(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tuned, "FOLDER", tmp_path_factory.mktemp("tuned"))

    def ship(method):
        tuned_on = {"checkpoint": checkpoint_id(load("llava")[0])}
        MethodFile(describe(method), tuned_on).write(tuned.FOLDER / "tiny.json")

    command = "pope pope.json --choose --method tuned --set tuned.beta=0.5"
    ship(VCD(2))
    assert "tuned / mask alone" in bench(command)[0]
    assert json.loads(Path("out/summary.json").read_text())["arms"]["tuned"]["method"] == describe(
        VCD(2, 0.5)
    )
    assert "tuned" in bench(f"{command} --method vcd --set vcd.alpha=2 --set vcd.beta=0.5", "twice")[0]
    ship(VCD(3))
    with pytest.raises(InputError, match=r"tuned\.method\.alpha = 2, not 3"):
        bench(command)


def test_tone_gates_from_saved_answers_equal_the_live_gate(loads):
    live = "--method tpcd,tpcd-gated,blank --set tpcd-gated.judged=pressure --set tpcd-gated.gate=surface"
    main, negatives, _, positives = bench(f"tone --drawn 1 {live} --main-prompt pressure --max-new-tokens 3")
    assert main["tpcd-gated"] == main["tpcd + surface gate"]
    assert main["blank / mask alone"] == main["pressure"]
    assert (len(negatives["plain"]), len(positives["plain"])) == (4, 3)
    assert '- main_prompt: "pressure"' in Path("out/report.md").read_text()
    assert "tone-matters" not in Path("out/report.md").read_text()

    shutil.copytree("out", "other")
    pooled, negatives, *_ = bench("tone --drawn 1 --rescore --pool other --without time --versus safe")
    assert pooled["tpcd"]["Positive accuracy"]["of"] == 2 * 2
    assert "clock_without_hands" not in negatives["plain"]
    assert len(loads) == 1
