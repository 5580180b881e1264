"""Method files, and the method "tuned"."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
from zoo import conversation, load, picture

import contrafuse as cf
from contrafuse.cli.flags import parse_method
from contrafuse.datasets.results import Manifest, read_results
from contrafuse.datasets.running import run
from contrafuse.methods import tuned
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.method_file import MethodFile
from contrafuse.methods.registry import METHODS, describe, named, parse, resolve

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")

NESTED = cf.Combined(cf.PAI(0, 0, 0.3, [1, 2]), cf.TPCD(1, safe="{query} é"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(tuned, "FOLDER", tmp_path)


def write(method, **tuned_on):
    MethodFile(describe(method), tuned_on).write(Path("best.json"))


@pytest.mark.parametrize("method", [*(kind() for kind in METHODS.values()), NESTED], ids=lambda m: m.name)
def test_a_file_gives_back_its_method(method):
    write(method)
    assert resolve("best.json") == resolve(Path("best.json").rename("best.txt")) == method


def test_settings_apply_on_top_and_a_files_values_are_no_defaults():
    write(NESTED)
    assert parse("best.json", ["edit.boost=1"]).edit == cf.PAI(0, 0, 1, [1, 2])
    write(cf.TPCD())
    assert parse("best.json", defaults_version=1) == cf.TPCD() != parse("tpcd", defaults_version=1)


def test_whole_numbers_may_have_a_point():
    method = {"name": "deco", "layers": [1.0, 2], "top_k": 5.0}
    Path("best.json").write_text(json.dumps({"format": 1.0, "method": method}), encoding="utf-8-sig")
    assert resolve("best.json") == cf.DeCo(layers=(1, 2), top_k=5)


def test_a_name_opens_a_file_only_if_it_says_so():
    write(cf.VCD())
    with pytest.raises(cf.InputError, match="unknown method"):
        named("best.json")
    Path("best.json").rename("best")
    with pytest.raises(cf.InputError, match="unknown method"):
        resolve("best")


def test_a_file_imports_nothing_but_the_command_line_may():
    Path("own_method.py").write_text("import contrafuse as cf\nclass Own(cf.VCD): pass\n")
    Path("best.json").write_text(json.dumps({"format": 1, "method": {"name": "own_method:Own", "alpha": 3}}))
    sys.path.append(str(Path.cwd()))
    for read in (resolve, parse_method):
        with pytest.raises(cf.InputError, match="a file imports nothing"):
            read("best.json")
    assert "own_method" not in sys.modules
    assert parse_method("own_method:best.json") == resolve("best.json") == sys.modules["own_method"].Own(3)
    del sys.modules["own_method"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ("", "line 1: not valid JSON"),
        pytest.param("[" * 10**5, "nested too deeply", id="deep"),
        ('{"name": "vcd"}', "not a method file"),
        ('{"format": 2}', "upgrade contrafuse"),
        ('{"format": 1, "method": "vcd"}', "must be objects"),
        ('{"format": 1, "method": {"name": "vcd"}, "alpha": 2}', "unknown key 'alpha'"),
        ({"alpha": 1}, "'name' is None"),
        ({"name": "vcd", "alfa": 1}, "no parameter 'alfa'"),
        ({"name": "vcd", "alpha": "1"}, "alpha must be a finite number"),
        ({"name": "combined", "edit": "own_method:Own"}, "edit must be a Method"),
        ({"name": "tuned"}, "choose from"),
        ({"name": "contrafuse.methods.tuned:Tuned"}, "no method class"),
        ({"name": "pathlib:Path"}, "no method class"),
        ('{"format": 1, "method": {"name": "vcd", "alpha": 1, "alpha": 2}}', "'alpha' twice"),
    ],
)
def test_a_faulty_file_is_named(content, message):
    if content is not None:
        text = content if isinstance(content, str) else json.dumps({"format": 1, "method": content})
        Path("best.json").write_text(text)
    with pytest.raises(cf.InputError, match=rf"best\.json.*{message}"):
        resolve("best.json")


def test_every_call_takes_a_file_and_tuned():
    engine, messages = cf.Engine(*load("llava")), conversation("What is this?", picture(0))
    write(cf.VCD(4), checkpoint=checkpoint_id(engine.model))
    inputs = engine.branches(messages, "plain")["main"].inputs

    def results(method):
        return (
            engine.chat(messages, method, max_new_tokens=6).token_ids,
            engine.generate(**inputs, method=method, max_new_tokens=6).tolist(),
            engine.submit(cf.Task(messages, method, options={"max_new_tokens": 6})).result().token_ids,
            pytest.approx(engine.choose(messages, ["yes", "no"], method).scores, abs=1e-4),
            list(engine.branches(messages, method)),
        )

    expected = results(cf.VCD(4))
    expected = (*expected[:3], expected[3].expected, expected[4])
    for method in ("best.json", Path("best.json"), "tuned"):
        assert results(method) == expected
    assert expected[0] != results("plain")[0] == results(parse("tuned", ["alpha=0"]))[0]


def test_a_checkpoint_survives_a_cast_and_a_copy_but_not_training(tmp_path):
    model, processor = load("llava")
    write(cf.VCD(), checkpoint=(own := checkpoint_id(model)), model="tiny")
    copy.deepcopy(model).half().save_pretrained(tmp_path / "renamed")
    assert checkpoint_id(type(model).from_pretrained(tmp_path / "renamed", dtype=torch.bfloat16)) == own

    engine, messages = cf.Engine(copy.deepcopy(model), processor), conversation("What?", picture(0))
    engine.chat(messages, "tuned", max_new_tokens=1)
    with torch.no_grad():
        for weight in engine.model.parameters():
            weight += 1e-3 * weight.abs().mean() * torch.randn(weight.shape, generator=torch.Generator())
    with pytest.raises(cf.InputError, match=r"only for tiny.*contrafuse-bench tune"):
        engine.chat(messages, "tuned", max_new_tokens=1)


def test_a_stored_run_records_what_tuned_stood_for_and_refuses_another(tmp_path_factory):
    engine, output = cf.Engine(*load("llava")), tmp_path_factory.mktemp("run") / "answers.jsonl"
    methods = "plain", "tuned", "plain", "tuned"
    items = [({"at": at}, cf.Task(conversation("What?", picture(0)), m)) for at, m in enumerate(methods)]

    def resume(rows=None):
        if rows:
            output.write_text("".join(output.read_text().splitlines(keepends=True)[:rows]))
        return run(engine, items, {}, output, options={"max_new_tokens": 2})

    with pytest.raises(cf.InputError, match="contrafuse-bench tune"):
        resume()
    write(cf.VCD(2), checkpoint=checkpoint_id(engine.model))
    assert resume().errors == resume(2).errors == 0
    assert Manifest.read(output).loaded["tuned"] == describe(cf.VCD(2))
    write(cf.VCD(3), checkpoint=checkpoint_id(engine.model))
    with pytest.raises(cf.InputError, match=r"tuned\.alpha = 2, not 3"):
        resume(2)
    assert "tuned" not in [methods[row.fields["at"]] for row in read_results(output)][2:]
