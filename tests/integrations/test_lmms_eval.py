"""The real lmms-eval, offline, on tasks written here."""

import json
import os
import subprocess
import sys
import weakref

import pytest
import zoo
from lmms_eval.api.instance import Instance
from lmms_eval.models import get_model
from request_files import questions, write_rows

from contrafuse import TPCD, Engine, InputError
from contrafuse.integrations.lmms_model import _options, _until

TASK = """
task: {name}
dataset_path: json
dataset_kwargs:
  data_files:
    test: {data}
test_split: test
output_type: generate_until
doc_to_visual: !function pictures.visual
doc_to_text: prompt
doc_to_target: gold
generation_kwargs:
  max_new_tokens: {tokens}
  temperature: 0
  top_p: 1.0
  num_beams: 1
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
"""
PICTURES = """
from PIL import Image

def visual(doc):
    return [Image.open(doc["image"])]
"""


def test_the_command_runs_local_tasks_with_a_method(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine, rows, lengths = Engine(*zoo.load("llava")), questions(tmp_path, 8), {"brief": 3, "lengthy": 6}
    asked = [zoo.conversation(row["prompt"], row["image"]) for row in rows]
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/pictures.py").write_text(PICTURES)
    expected = {}
    for name, tokens in lengths.items():
        expected[name] = [reply.text for reply in engine.chat(asked, TPCD(alpha=3), max_new_tokens=tokens)]
        golds = [*expected[name][:6], "wrong", "wrong"]
        data = write_rows(
            tmp_path / f"{name}.jsonl", [r | {"gold": g} for r, g in zip(rows, golds, strict=True)]
        )
        (tmp_path / f"tasks/{name}.yaml").write_text(TASK.format(name=name, data=data, tokens=tokens))
    assert expected["lengthy"] != [reply.text for reply in engine.chat(asked, "tpcd", max_new_tokens=6)]

    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    command = [sys.executable, "-m", "lmms_eval", "--model", "contrafuse", "--tasks", ",".join(lengths)]
    command += ["--model_args", f"pretrained={model},method=tpcd,alpha=3,dtype=float32"]
    command += ["--include_path", "tasks", "--log_samples", "--output_path", "out"]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True, timeout=200)

    reports = list(tmp_path.glob("out/**/*results.json"))
    assert reports, done.stdout + done.stderr
    for name in lengths:
        samples = next(tmp_path.glob(f"out/**/*samples_{name}.jsonl")).read_text().split("\n")[:-1]
        assert [json.loads(sample)["filtered_resps"] for sample in samples] == expected[name]
        assert json.loads(reports[0].read_text())["results"][name]["exact_match,none"] == 0.75


@pytest.fixture
def generate(model):
    plugin = get_model("contrafuse").create_from_arg_string(
        f"pretrained={model},method=vcd,beta=0,dtype=float32"
    )
    plugin.task_dict["task"] = {"test": ["image", "image", "video"]}

    def messages(kind):
        content = [{"type": kind, "url": zoo.picture()}, {"type": "text", "text": "What is it?"}]
        return [{"role": "user", "content": content}]

    def generate(documents, **options):
        requests = [
            Instance(
                "generate_until",
                ("", messages, {"max_new_tokens": 8, **options}, document, "task", "test"),
                0,
                {"task": "task", "doc_id": document, "repeats": 1},
            )
            for document in documents
        ]
        return [result.text for result in plugin.generate_until(requests)]

    return generate


def test_until_cuts_the_answer(generate):
    (whole,) = generate([0])
    assert generate([0], until=[whole[3:5]]) == [whole[: whole.index(whole[3:5])]]


@pytest.mark.parametrize(
    ("stops", "kept"),
    [
        (["\n\n"], "A\n\nB. Q: C"),
        (["Q:", "\n\n"], "A"),
        (["Q:", ". Q"], "A\n\nB"),
        ("Q:", "A\n\nB. "),
        ([], "A\n\nB. Q: C"),
    ],
)
def test_the_first_stop_counts_but_not_the_default_one(stops, kept):
    assert _until("A\n\nB. Q: C", stops) == kept


def test_defaults_are_those_of_lmms_evals_transformers_model():
    assert _options({"until": ["\n\n"]}) == {"max_new_tokens": 4096, "do_sample": False}


def test_clean_frees_the_model_for_a_judge(model):
    plugin = get_model("contrafuse").create_from_arg_string(f"pretrained={model}")
    weights = weakref.ref(plugin.engine.model)
    plugin.clean()
    assert weights() is None


def test_a_revision_of_digits_stays_text(monkeypatch):
    def load(name, revision, **_):
        raise InputError(repr(revision))

    monkeypatch.setattr(Engine, "from_pretrained", load)
    with pytest.raises(InputError, match="'1234567'"):
        get_model("contrafuse").create_from_arg_string("pretrained=any,revision=1234567")


def test_samples_follow_the_document_and_repeats_differ(generate):
    first, second, repeat = generate([0, 1, 0], temperature=9.0)
    assert generate([1, 0], temperature=9.0) == [second, first]
    assert repeat != first


def test_what_cannot_be_done_is_said(generate):
    with pytest.raises(InputError, match="num_beams=5 cannot be combined with do_sample"):
        generate([0], num_beams=5, temperature=1.0)
    with pytest.raises(InputError, match="'video' is not supported"):
        generate([2])
    with pytest.warns(UserWarning, match="ignores the generation_kwargs image_aspect_ratio"):
        generate([0], image_aspect_ratio="original")
