import json
import re
from dataclasses import replace

import pytest
import zoo

from contrafuse import InputError, Task
from contrafuse.datasets import grouping
from contrafuse.datasets.columns import Columns
from contrafuse.datasets.requests import Requests
from contrafuse.datasets.rows import Row

CLEAN = {"id": 7, "image": "a.png", "prompt": "Why?"}


@pytest.fixture
def task(tmp_path):
    (tmp_path / "a.png").touch()
    return lambda fields, **settings: Requests(tmp_path, **settings).task(Row(1, fields))


def shown(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "Why?"}]}]


@pytest.mark.parametrize(
    "fields",
    [
        {"question_id": "7", "image": "a.png", "text": "Why?", "answer": "gold"},
        {"ID": "7 ", "Image ": " a.png ", "QUESTION": "Why? ", "candidates": ""},
        {**CLEAN, "prompt": "<image>\nWhy?"},
        {"id": 7, "image": "a.png", "query": "Why?"},
        {**CLEAN, "query": "Something else."},
        {**CLEAN, "image": {"bytes": None, "path": "a.png"}},
        {"id": 7, "images": ["a.png"], "messages": [{"role": "user", "content": "Why?"}]},
        {"id": 7, "images": ["a.png"], "messages": [{"role": "user", "content": "<image>Why?"}]},
        {"id": 7, "images": ["a.png"], "messages": shown({"type": "image", "text": None, "index": 0})},
        {
            "id": 7,
            "image": "a.png",
            "conversations": [{"from": "human", "value": "<image>\nWhy?"}, {"from": "gpt", "value": "Gold."}],
        },
        {
            "id": 7,
            "images": ["a.png"],
            "messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Gold."}],
        },
        {**CLEAN, "image": ["a.png"]},
        {**CLEAN, "question_id": 9, "question": "Why?", "text": " ", "images": None},
        {**CLEAN, "messages": shown({"type": "image", "path": "a.png"})},
        {**CLEAN, "image": '["a.png"]'},
        {"id": 7, "messages": shown({"type": "image", "path": "a.png"})},
        {"id": 7, "messages": json.dumps(shown({"type": "image_url", "image_url": {"url": "a.png"}}))},
    ],
)
def test_other_spellings_give_the_same_task_and_seed(task, tmp_path, fields):
    assert task(fields) == replace(task(CLEAN), fields=fields)
    assert task(fields).messages == zoo.conversation("Why?", tmp_path / "a.png")


def test_the_seed_follows_the_run_and_the_row(task):
    tasks = task(CLEAN), task(CLEAN, seed=1), task({**CLEAN, "id": 8}), task({**CLEAN, "prompt": "How?"})
    assert len({one.seed for one in tasks}) == 4


def test_a_template_names_fields_and_a_rows_own_braces_stay_text(task):
    row = {**CLEAN, "prompt": "{0} {id} {prompt}", "option A": "{id}", "B": None}
    made = task(row, template='{prompt} {option A}{B} As {"a": {id}} {{id}}', system="{prompt}")
    assert [m["content"][-1]["text"] for m in made.messages] == [
        "{prompt}",
        '{0} {id} {prompt} {id} As {"a": 7} {id}',
    ]
    assert task({"image": [], "q": "Why?"}, template="{q}").messages == zoo.conversation("Why?")
    assert (
        task(CLEAN, template="{prompt} {id}", defaults_version=1).messages[0]["content"][1]["text"]
        == "Why? {id}"
    )
    with pytest.raises(InputError, match="must contain"):
        task(CLEAN, template="Why?")
    with pytest.raises(InputError, match=r"\{hint\} in the template; it has 'id', 'image', 'prompt'"):
        task(CLEAN, template="{prompt} {hint}")


@pytest.mark.parametrize(
    ("prompt", "images", "parts"),
    [
        ("Left: <image> Right: <image>", 2, ["Left: ", None, " Right: ", None]),
        ("Why?\n<image>", 1, ["Why?", None]),
        ("<image> <image>\nWhy?", 2, [None, None, "Why?"]),
        ("<image>\nWhy?", 2, [None, None, "Why?"]),
        ("What is <image> in SVG?", 0, ["What is <image> in SVG?"]),
    ],
)
def test_images_stand_where_their_marks_are(task, prompt, images, parts):
    (turn,) = task({"prompt": prompt, "image": ["a.png"] * images}).messages
    assert [part.get("text") for part in turn["content"]] == parts


def test_any_column_can_be_mapped_and_a_null_image_there_is_text_alone(task, tmp_path):
    columns = Columns.parse(["prompt=Ask", "image=file_name"])
    row = {"ask": "Why?", "file_name": "a.png", "text": "A caption.", "image": 5}
    assert task(row, columns=columns).messages == zoo.conversation("Why?", tmp_path / "a.png")
    assert task(row | {"file_name": None}, columns=columns).messages == zoo.conversation("Why?")
    assert task({"prompt": "Why?"}, columns=Columns.parse(["image="])).messages == zoo.conversation("Why?")
    assert task({"image": "a.png"}, prompt="Why?").messages == task(CLEAN, prompt="Other.").messages
    with pytest.raises(InputError, match="it has 'ask'; correct --field image=file_name"):
        task({"ask": "Why?"}, columns=columns)
    with pytest.raises(InputError, match="'picture' is none of prompt, image"):
        Columns.parse(["picture=a"])


def test_a_row_keeps_its_own_system_message_and_its_fields(task):
    fields = {"messages": [{"role": "system", "content": "Own."}, {"role": "user", "content": "Why?"}]}
    before = json.dumps(fields)
    made = task(fields, system="Other.", template="{prompt} Briefly.")
    assert [m["content"][0]["text"] for m in made.messages] == ["Own.", "Why? Briefly."]
    assert json.dumps(fields) == before


@pytest.mark.parametrize("candidates", [["yes", "no"], '["yes", "no"]', "yes | no"])
def test_candidates(task, candidates):
    assert task({**CLEAN, "candidates": candidates}).candidates == ["yes", "no"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"img": "a.png", "prompt": "Why?"},
            "needs a value for 'image', or [] for none; it has 'img', 'prompt'",
        ),
        ({"image": "a.png", "ask": "Why?"}, "--field prompt=COLUMN"),
        ({**CLEAN, "prompt": ["Why?"]}, "must be text"),
        ({**CLEAN, "image": 3}, "must be a path or a URL"),
        ({**CLEAN, "image": "b.png"}, "no image file"),
        ({**CLEAN, "image": "."}, "no image file"),
        ({**CLEAN, "image": "a\0.png"}, "no image file"),
        ({**CLEAN, "image": "a" * 5000}, "image"),
        ({**CLEAN, "candidates": '["yes", no]'}, "not valid JSON"),
        ({"img": "a.png", "conversations": [{"from": "human", "value": "<image>\nWhy?"}]}, "--field image="),
        ({"messages": "Why?"}, "messages must be"),
        ({**CLEAN, "prompt": "a <image> b <image> c"}, "1 images, but 2 places"),
        ({"image": "b.png", "messages": shown({"type": "image", "path": "a.png"})}, "'image' beside"),
        ({"question": "How?", "messages": shown({"type": "image", "path": "a.png"})}, "'question' beside"),
        ({"messages": [{"role": "USER", "content": "Why?"}]}, "message 1 has the role 'USER'"),
        ({"image": "a.png", "question": "Why?", "text": "A cat."}, "both 'question' and 'text'"),
        ({**CLEAN, "images": ["a.png", "b.png"]}, "both 'image' and 'images'"),
        ({**CLEAN, "Prompt": "How?"}, "both 'prompt' and 'Prompt'"),
    ],
)
def test_a_bad_row_names_the_cause(task, fields, message):
    with pytest.raises(InputError, match=re.escape(message)):
        task(fields)


@pytest.mark.parametrize("key", ["image", "path", "url", "image_url"])
def test_no_spelling_of_a_url_passes_unasked(task, key):
    url = "https://example.invalid/a.png"
    for source in (url, f" {url}", {"url": url}):
        fields = {"messages": shown({"type": "image", key: source})}
        with pytest.raises(InputError, match="--allow-urls"):
            task(fields)
        assert task(fields, allow_urls=True).messages == zoo.conversation("Why?", url)


def test_grouping_keeps_an_image_together_within_a_bounded_window(monkeypatch):
    def groups(size):
        tasks = ((n, Task(zoo.conversation("?", f"{n % 3}.png")), size) for n in range(9))
        return [[index for index, _ in group] for group in grouping.by_image(tasks)]

    assert groups(1) == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]
    assert groups(grouping.WINDOW_BYTES) == [[n] for n in range(9)]
    monkeypatch.setattr(grouping, "WINDOW_ROWS", 4)
    assert groups(1) == [[0, 3], [1, 4], [2, 5], [6], [7], [8]]


def test_an_image_parts_options_reach_the_task(tmp_path):
    (tmp_path / "a.png").touch()
    messages = [{"role": "user", "content": [{"type": "image", "path": "a.png", "max_pixels": 99}]}]
    task = Requests(tmp_path).task(Row(1, {"messages": messages}))
    assert task.messages[0]["content"] == [{"type": "image", "image": tmp_path / "a.png", "max_pixels": 99}]


def test_a_template_surrounds_a_prompt_with_all_its_images(task):
    row = {"prompt": "Is <image> like <image>?", "image": ["a.png"] * 2}
    (turn,) = task(row, template="Q: {prompt} A:").messages
    assert [part.get("text") for part in turn["content"]] == ["Q: Is ", None, " like ", None, "? A:"]
