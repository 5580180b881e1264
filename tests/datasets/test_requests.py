import json
import re
from dataclasses import replace

import pytest
import zoo

from contrafuse import InputError, Task
from contrafuse.datasets import grouping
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
        {**CLEAN, "prompt": "Why?\n<image>"},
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


def test_braces_stay_text(task):
    made = task(
        {**CLEAN, "prompt": "{0} {id} {prompt}"}, template='{prompt} As {"a": {id}}', system="{prompt}"
    )
    assert [m["content"][-1]["text"] for m in made.messages] == [
        "{prompt}",
        '{0} {id} {prompt} As {"a": {id}}',
    ]
    with pytest.raises(InputError, match="must contain"):
        task(CLEAN, template="{question}")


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
        ({"image": "a.png", "query": "Why?"}, "needs a value for 'prompt'"),
        ({**CLEAN, "prompt": ["Why?"]}, "must be text"),
        ({**CLEAN, "image": 3}, "must be a path or a URL"),
        ({**CLEAN, "image": "b.png"}, "no image file"),
        ({**CLEAN, "image": "."}, "no image file"),
        ({**CLEAN, "image": "a\0.png"}, "no image file"),
        ({**CLEAN, "image": "a" * 5000}, "image"),
        ({**CLEAN, "candidates": '["yes", no]'}, "not valid JSON"),
        ({"messages": "Why?"}, "messages must be"),
        ({"image": "a.png", "messages": [{"role": "user", "content": "Why?"}]}, "beside its 'messages'"),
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
