import json
import random
import tracemalloc

import pytest

from contrafuse.datasets import rows
from contrafuse.datasets.rows import read_rows
from contrafuse.errors import InputError

ROWS = [{"image": "a.png", "prompt": 'Café; a "cat", {or}\nnot?'}, {"image": "b.png", "prompt": "Why?"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUOTED = '"Café; a ""cat"", {or}\nnot?"'
FORMS = {
    "lines": LINES,
    "lines, joined with cat": LINES.replace("\n{", "\n\ufeff{"),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    **{f"csv with {d!r}": f"image{d}prompt\na.png{d}{QUOTED}\n{d}\nb.png{d}Why?\n" for d in ",;\t|"},
    "csv with a hint": f"sep=;\nimage;prompt\na.png;{QUOTED}\nb.png;Why?",
    "csv with spaces": f"image, prompt\na.png, {QUOTED}\nb.png, Why?",
    "csv with empty columns": f",,\nimage,prompt,\na.png,{QUOTED},\nb.png,Why?,\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "requests.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_rows(path))

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("\n \n", "\r")])
def test_every_form_gives_the_same_rows(read, form, start, newline):
    found = read((start + FORMS[form] + "\n\n").replace("\n", newline))
    assert [(row.fields, row.fault) for row in found] == [(row, None) for row in ROWS]


@pytest.mark.parametrize(
    ("form", "lines"), [("lines", [2, 3]), ("indented array", [3, 7]), ("csv with ';'", [3, 6])]
)
def test_a_row_knows_its_line(read, form, lines):
    assert [row.line for row in read("\n" + FORMS[form])] == lines


def test_an_array_reads_alike_wherever_a_chunk_ends(read, monkeypatch):
    rng = random.Random(0)
    values = [1234567, -1.5e-7, True, None, 'é\\"😀\n', [[], {}]]
    for chunk in range(2, 40):
        monkeypatch.setattr(rows, "_CHUNK", chunk)
        expected = [{"n": n, "value": rng.choice(values)} for n in range(12)]
        text = json.dumps(expected, indent=rng.choice([None, 1]))
        assert [row.fields for row in read(text)] == expected


def test_names_match_in_any_case(read):
    (row,) = read(" IMAGE ;Question;prompt\na.png;Why?;\n")
    assert (row.get("image"), row.get("prompt", "question"), row.get("id")) == ("a.png", "Why?", None)


def test_two_names_for_one_field_must_agree(read):
    same, other, cased = read(
        '{"text": "Why?", "question": "Why? "}\n{"text": "A cat.", "question": "Why?"}\n'
        '{"text": "A", "TEXT": "B"}'
    )
    assert same.get("text", "question") == "Why?"
    with pytest.raises(InputError, match="both 'text' and 'question', with different values"):
        other.get("text", "question")
    with pytest.raises(InputError, match="both 'text' and 'TEXT'"):
        cased.get("text")


def test_one_unnamed_column_is_kept(read):
    (row,) = read(",image,,prompt\n0,a.png,,Why?\n")
    assert (row.fields, row.fault) == ({"": "0", "image": "a.png", "prompt": "Why?"}, None)


def test_a_tsv_keeps_its_inch_marks_and_its_quoted_tabs(read):
    found = read('image\tprompt\na.png\tA 5" nail?\nb.png\tOr 6"\nc.png\t"a\tb"\n')
    assert [row.get("prompt") for row in found] == ['A 5" nail?', 'Or 6"', "a\tb"]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ('{"image": \n{"a": 1}\n', "not valid JSON"),
        ('image": 1}\n{"a": 1}\n', "not valid JSON"),
        ('{"a":' * 100_000 + '\n{"a": 1}\n', "not valid JSON"),
        ('[3, {"a": 1}]', "must be a JSON object, not 3"),
        ("image,prompt\na.png,Red, or blue?\nb.png,Why?\n", "has 3 cells, but the header names 2"),
        (",,prompt\n0,x,Why?\n1,,How?\n", "columns 1 and 2 both have a value but no name"),
        ('{"a": 1, "a": 2}\n{"a": 1, "a": 1}\n', "the key 'a' twice"),
        ('[{"messages": [{"text": "a", "text": "b"}]}, {"a": 1}]', "the key 'text' twice"),
    ],
    ids=range(8),
)
def test_a_bad_row_spares_the_next(read, content, fault):
    bad, good = read(content)
    assert fault in bad.fault
    assert good.fault is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (("a" + LINES).encode() + b"\0", "has a NUL"),
        (("\n" + LINES).encode("cp1252"), "line 2: not UTF-8"),
        (FORMS["indented array"].replace("Why", "é").encode("cp1252"), "line 8: not UTF-8"),
        (FORMS["indented array"].replace('"b.png"', "b.png"), "line 7: not valid JSON"),
        (FORMS["array"][:-1], "closing ']'"),
        (FORMS["array"] * 2, "text follows the JSON array"),
        ('image,prompt\na.png,"Why?\nb.png,How?\n', "line 2: not valid CSV"),
        ("image,prompt,Prompt\n", "two columns are named 'prompt'"),
        (
            'image\tprompt\na.png\t"Why?\nb.png\tHow?\nc.png\tIs it 5"\n',
            "line 2: a double quote opens a cell",
        ),
        ('image\tprompt\tanswer\na.png\t"How long?\t5"\n', "line 2: a double quote opens a cell"),
        ('image\tprompt\na.png\t"Up" or "Us"?\n', 'line 2: not valid CSV .* write that " twice'),
    ],
    ids=range(11),
)
def test_a_broken_file_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        ('{"p": "', "x"),
        ('[{"p": "', "é"),
        ('[{"p": [', "1,\n"),
        ("p\n", "x"),
        ('p\n"', "x\n"),
        ("p\n", '"\n",'),
    ],
)
def test_a_huge_row_is_refused_before_it_is_read(tmp_path, monkeypatch, start, filler):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 1000)
    path = tmp_path / "huge"
    path.write_text(start + filler * 5_000_000, encoding="utf-8")
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
            list(read_rows(path))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_cell_may_hold_an_image(read):
    assert len(read("image,prompt\n" + "x" * 200_000 + ",Why?")[0].fields["image"]) == 200_000
