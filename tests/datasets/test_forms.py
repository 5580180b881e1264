"""Data as people have it, through `contrafuse run`. Every form gives the answers of a clean file."""

import base64
import csv
import datetime
import json
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import zoo
from PIL import Image, ImageFile
from typer.testing import CliRunner

import contrafuse as cf
from contrafuse.cli import app, flags
from contrafuse.datasets import running, spreadsheet
from contrafuse.datasets.requests import Requests
from contrafuse.datasets.results import Manifest, read_results
from contrafuse.datasets.rows import read_rows
from contrafuse.prompts import images

PROMPT = "Describe this image."


@pytest.fixture
def engine(engine_for):
    return engine_for(frozen=True)


@pytest.fixture
def run(engine, tmp_path, monkeypatch):
    """Runs the command in a folder that has 0.png and 1.png, and returns the rows that it stored."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(flags, "load_engine", lambda *_, **__: engine)
    for seed in range(2):
        zoo.picture(seed).save(f"{seed}.png")

    def command(requests, *options, output="out.jsonl"):
        words = ["run", requests, "-o", output, "--method", "plain", "--max-new-tokens", "4", *options]
        CliRunner().invoke(app, words, catch_exceptions=False)
        return list(read_results(tmp_path / output))

    return command


@pytest.fixture
def answers(engine):
    return [
        engine.chat(zoo.conversation(PROMPT, zoo.picture(seed)), max_new_tokens=4).text for seed in range(2)
    ]


def texts(rows):
    return [row.error or row.result["text"] for row in rows]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def test_a_folder_is_captioned_in_a_stable_order_and_resumes(run, answers, tmp_path, monkeypatch):
    names = {' ["b"].PNG': 1, "a/z.png": 0, "a b.png": 1, "data:c,.png": 0}
    for name, seed in {**names, ".hidden/a.png": 0, "._a.png": 0}.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        zoo.picture(seed).save(tmp_path / "photos" / name, "PNG")
    (tmp_path / "photos/notes.txt").touch()
    (tmp_path / "photos/a/up").symlink_to("..")
    with pytest.raises(cf.InputError, match="give --prompt TEXT"):
        run("photos")
    rows = run("photos", "--prompt", PROMPT)
    assert [row.fields["image"] for row in rows] == list(names)
    assert texts(rows) == [answers[seed] for seed in names.values()]
    kept = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)[:2]
    (tmp_path / "out.jsonl").write_text("".join(kept))
    assert texts(run("photos", "--prompt", PROMPT)) == texts(rows)
    with pytest.raises(cf.InputError, match="was made with prompt"):
        run("photos", "--prompt", "Why?")
    (tmp_path / "empty").mkdir()
    with pytest.raises(cf.InputError, match="holds no images"):
        run("empty", "--prompt", PROMPT, output="other.jsonl")


def test_a_missing_field_is_named_before_the_model_loads_or_a_file_is_written(
    run, answers, tmp_path, monkeypatch
):
    name = write_lines(
        tmp_path / "in.jsonl", [{"file_name": f"{n}.png", "ask": "Describe"} for n in range(2)]
    )
    with (
        monkeypatch.context() as patch,
        pytest.raises(cf.InputError, match="'file_name', 'ask'; give --prompt"),
    ):
        patch.setattr(flags, "load_engine", None)
        run(name)
    assert not (tmp_path / "out.jsonl").exists()
    assert texts(run(name, "--field", "image=file_name", "--prompt-template", "{ask} this image.")) == answers


def test_a_templates_backslash_n_is_a_line_break(run, engine, tmp_path):
    name = write_lines(tmp_path / "in.jsonl", [{"image": [], "question": r"a\nb", "A": "dog"}])
    rows = run(name, "--prompt-template", r"{question}\nA. {A} \\nu")
    assert texts(rows) == [engine.chat(zoo.conversation("a\\nb\nA. dog \\nu"), max_new_tokens=4).text]


def test_every_form_of_an_image_and_no_blob_in_the_output(run, answers, tmp_path):
    content = base64.b64encode((tmp_path / "1.png").read_bytes()).decode()
    forms = [
        (tmp_path / "1.png").as_uri(),
        content,
        f"data:image/png;base64,{content}",
        {"path": "1.png", "bytes": None},
    ]
    forms += [content[:100], f"data:image/png;base64,{content[60:]}"]
    rows = run(write_lines(tmp_path / "in.jsonl", [{"image": form, "prompt": PROMPT} for form in forms]))
    assert texts(rows)[:4] == [answers[1]] * 4 and all("the image" in row.error for row in rows[4:])
    assert content[70:90] not in (tmp_path / "out.jsonl").read_text()
    assert rows[1].fields["image"].startswith(f"<{len(content)} bytes, sha256 ")


def test_a_line_of_an_openai_batch_has_its_own_options(run, engine, tmp_path):
    content = [{"type": "image_url", "image_url": {"url": "0.png"}}, {"type": "text", "text": PROMPT}]
    messages, whole = zoo.conversation(PROMPT, zoo.picture(0)), {"max_new_tokens": 9}
    stop = engine.chat(messages, **whole).text[5:7]
    cases = [
        ({}, {"max_new_tokens": 4}),
        (
            {"max_tokens": 9, "temperature": 2, "seed": 5},
            {**whole, "do_sample": True, "temperature": 2.0, "seed": 5},
        ),
        ({"max_completion_tokens": 9, "stop": stop}, {**whole, "stop": stop}),
        (
            {"method": "tpcd", "method_params": {"alpha": 5}},
            {"method": cf.TPCD(alpha=5), "max_new_tokens": 4},
        ),
    ]
    bodies = [{"model": "any", "messages": [{"role": "user", "content": content}], **own} for own, _ in cases]
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body} for body in bodies
    ]
    rows = run(write_lines(tmp_path / "in.jsonl", [*lines, {"body": bodies[0] | {"tools": [{}]}}]))
    assert texts(rows)[:4] == [engine.chat(messages, **options).text for _, options in cases]
    assert stop not in texts(rows)[2] and "tools: contrafuse does not support it" in rows[4].error


@pytest.mark.parametrize("kind", ["parquet", "shards", "saved", "splits"])
def test_parquet_and_saved_datasets(run, answers, tmp_path, kind):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    stored = [{"bytes": (tmp_path / f"{seed}.png").read_bytes(), "path": "gone.png"} for seed in range(2)]
    table = pyarrow.table({"image": stored, "question": [PROMPT] * 2, "day": [datetime.date(2020, 1, 2)] * 2})
    folder = tmp_path / "data" / ("test" if kind == "splits" else "")
    folder.mkdir(parents=True)
    if kind == "parquet":
        parquet.write_table(table, folder / "all")
    for at in range(2 if kind == "shards" else 0):
        parquet.write_table(table.slice(at, 1), folder / f"part-{at}.parquet")
    if kind in ("saved", "splits"):
        with pyarrow.ipc.new_stream(folder / "data.arrow", table.schema) as stream:
            stream.write(table)
        (folder / "state.json").write_text('{"_data_files": [{"filename": "data.arrow"}]}')
        (folder / "dataset_info.json").write_text("{}")
    if kind == "splits":
        (folder.parent / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
        with pytest.raises(cf.InputError, match="has the splits train, test; name one"):
            run("data")
    rows = run(str(folder / "all" if kind == "parquet" else folder))
    assert texts(rows) == answers and rows[0].fields["day"] == "2020-01-02"
    assert rows[0].fields["image"]["bytes"].startswith("<")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1\x15 and no more")
    with pytest.raises(cf.InputError, match=r"cannot read cut\.parquet"):
        run("cut.parquet", output="other.jsonl")


@pytest.mark.parametrize(
    "title",
    [
        "",
        "Questions\n",
        "Image\n\n",
        "My questions, v2\n",
        '"Dogs; cats; birds";;\n',
        "Café;;\nBy me;;\n;;\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_title_and_an_encoding_make_no_difference(tmp_path, title, encoding):
    path = tmp_path / "in.csv"
    path.write_text(f"{title}Image;Prompt;Kind\na.png;Où?;image\nb.png;text;id\n", encoding=encoding)
    if encoding == "cp1252":
        with pytest.raises(cf.InputError, match="--encoding"):
            list(read_rows(path))
    rows = read_rows(path, "cp1252" if encoding != "utf-8" else encoding)
    assert [list(row.fields.values()) for row in rows] == [["a.png", "Où?", "image"], ["b.png", "text", "id"]]


def test_a_row_that_looks_like_a_header_takes_none_of_those_above_it(tmp_path):
    (tmp_path / "in.csv").write_text("file,ask\na.png,Why?\nimage,text\n")
    assert len(list(read_rows(tmp_path / "in.csv"))) == 2
    with pytest.raises(cf.InputError, match="not a text encoding"):
        list(read_rows(tmp_path / "in.csv", "rot13"))


def cells(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_output_opens_in_a_spreadsheet_and_resumes(run, answers, tmp_path, monkeypatch):
    notes = ["=1+1", "-5"]
    name = write_lines(
        tmp_path / "in.jsonl", [{"image": f"{n}.png", "prompt": PROMPT, "note": notes[n]} for n in range(2)]
    )
    save, output = running._Run._save, tmp_path / "out.csv"

    def save_one(self, *arguments):
        save(self, *arguments)
        raise RuntimeError("stopped")

    with monkeypatch.context() as patch, suppress(RuntimeError):
        patch.setattr(running._Run, "_save", save_one)
        run(name, output="out.csv")
    assert len(cells(output)) == 1
    assert texts(run(name, output="out.csv")) == answers and output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert [(row["note"], row["contrafuse.text"]) for row in cells(output)] == [
        ("'=1+1", answers[0]),
        ("-5", answers[1]),
    ]
    with pytest.raises(cf.InputError, match="was made with seed"):
        run(name, "--seed", "1", output="out.csv")
    output.write_text("my own grades")
    with pytest.raises(cf.InputError, match="has been edited"):
        run(name, output="out.csv")
    assert output.read_text() == "my own grades"
    output.unlink()
    assert texts(run(name, "--seed", "1", output="out.csv")) == answers


@pytest.mark.parametrize("text", ["=A1", "+a", "- a dog", "@a", " =A1", "\ta", "＝A1", "-1+1"])
def test_no_answer_becomes_a_formula(text):
    assert spreadsheet._cell(text) == f"'{text}"


def test_json_lines_that_an_earlier_release_named_csv_go_on_as_they_are(run, answers, tmp_path):
    name = write_lines(tmp_path / "in.jsonl", [{"image": f"{n}.png", "prompt": PROMPT} for n in range(2)])
    run(name)
    (tmp_path / "old.csv").write_text((tmp_path / "out.jsonl").read_text().splitlines(keepends=True)[0])
    (tmp_path / "out.jsonl.run.json").rename("old.csv.run.json")
    assert texts(run(name, output="old.csv")) == answers
    assert len(list(map(json.loads, (tmp_path / "old.csv").read_text().splitlines()))) == 2


def test_too_many_pixels_are_refused_from_the_headers(tmp_path, monkeypatch):
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(cf.InputError, match="the first 14 images have 1,134,000,000 pixels"):
        list(images.load_images([tmp_path / "a.png"] * 14))


def test_a_folder_costs_no_more_memory_than_its_names(tmp_path):
    for number in range(2000):
        (tmp_path / f"{number}.png").touch()
    next(Requests(tmp_path, prompt=PROMPT).items(tmp_path))  # The first row fills caches of Python's own.
    tracemalloc.start()
    items = Requests(tmp_path, prompt=PROMPT).items(tmp_path)
    count = sum(1 for _ in islice(items, 2000))
    # pathlib interns each name, which may make Python's one table of such strings grow.
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*pathlib*")])
    tracemalloc.stop()
    assert count == 2000 and sum(trace.size for trace in held.traces) < 200 * count


def test_a_prompt_that_no_row_would_take_is_refused(run, answers, tmp_path):
    name = write_lines(tmp_path / "in.jsonl", [{"image": f"{n}.png", "text": "A caption."} for n in range(2)])
    with pytest.raises(cf.InputError, match="no row takes --prompt"):
        run(name, "--prompt", PROMPT)
    assert texts(run(name, "--prompt", PROMPT, "--field", "prompt=")) == answers


def test_notes_in_parquet_do_not_hide_a_folders_photographs(run, answers, tmp_path):
    (tmp_path / "metadata.parquet").touch()
    assert texts(run(".", "--prompt", PROMPT)) == answers


def test_a_blob_within_a_cells_json_is_not_repeated(run, answers, tmp_path):
    content = base64.b64encode((tmp_path / "1.png").read_bytes()).decode()
    cells = [json.dumps([f"data:image/png;base64,{content}"]), f" {content}"]
    rows = run(write_lines(tmp_path / "in.jsonl", [{"image": cell, "prompt": PROMPT} for cell in cells]))
    assert texts(rows) == [answers[1]] * 2 and content[70:90] not in (tmp_path / "out.jsonl").read_text()


def test_a_deleted_csv_of_an_earlier_release_starts_again_as_a_csv(run, answers, tmp_path):
    name = write_lines(tmp_path / "in.jsonl", [{"image": f"{n}.png", "prompt": PROMPT} for n in range(2)])
    run(name)
    (tmp_path / "out.jsonl.run.json").rename("old.csv.run.json")
    assert texts(run(name, output="old.csv")) == answers
    assert len(cells(tmp_path / "old.csv")) == 2


def test_a_program_resumes_a_run_of_version_1_by_its_rules(engine, answers, tmp_path):
    zoo.picture(0).save(tmp_path / "0.png")
    url = f"data:image/png;base64,{base64.b64encode((tmp_path / '0.png').read_bytes()).decode()}"
    path, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_lines(path, [{"image": url, "prompt": f"{PROMPT}<image>", "question": "Why?"}] * 2)

    def go(**version):
        items = partial(Requests(tmp_path, **version).items, path)
        running.run(engine, items, {}, output, options={"max_new_tokens": 4}, label=None)

    go(defaults_version=1)
    Manifest.path(output).write_bytes(replace(Manifest.read(output), defaults_version=1).encode())
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    go()
    assert texts(read_results(output)) == [answers[0]] * 2
