"""The output under faults. A stand-in answers out of order, so that a run takes milliseconds."""

import errno
import hashlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
import tracemalloc
from itertools import islice

import pytest
import zoo

from contrafuse import InputError, Task
from contrafuse.datasets import grouping, store
from contrafuse.datasets.answers import Answer
from contrafuse.datasets.requests import Item, Requests
from contrafuse.datasets.results import Manifest, beside, read_results
from contrafuse.datasets.running import run_with

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SETTINGS = {"method": {"name": "vcd", "alpha": 1.0}, "revision": None}
ITEMS = [
    Item({"id": n, "answer": "é"}, Task(zoo.conversation("?", f"{n % 7}.png")), n + 1) for n in range(60)
]


class Echo:
    """Logs each row once the run has taken its answer and come back for more."""

    def __init__(self, log, failing=(), stop_after=None, loaded=None):
        self.log, self.failing, self.stop_after = log, failing, stop_after
        self.loaded = loaded or {"commit": "abc"}

    def __call__(self, groups):
        rows = (row for group in groups for row, _ in reversed(group))
        for row in islice(rows, self.stop_after):
            yield Answer(row, {"error": "no"} if row in self.failing else {"text": f"é{row}"}, self.loaded)
            with self.log.open("a") as file:
                file.write(f"{row}\n")
        if self.stop_after is not None:
            raise KeyboardInterrupt


class Case:
    def __init__(self, folder):
        folder.mkdir()
        self.output, self.log = folder / "answers.jsonl", folder / "log"
        self.log.touch()

    def run(self, items=ITEMS, settings=SETTINGS, retry=False, **echo):
        return run_with(Echo(self.log, **echo), items, settings, self.output, retry_errors=retry, label=None)

    def interrupt(self, after, **arguments):
        with pytest.raises(KeyboardInterrupt):
            self.run(stop_after=after, **arguments)

    def taken(self):
        return [int(row) for row in self.log.read_text().split()]

    def files(self):
        return {path.name: path.read_bytes() for path in self.output.parent.glob("answers*")}

    def assert_complete(self):
        expected = [{**item.fields, "contrafuse": {"text": f"é{n}"}} for n, item in enumerate(ITEMS)]
        assert [json.loads(line) for line in self.output.read_bytes().splitlines()] == expected
        assert len(self.taken()) == len(set(self.taken())), "a finished row was answered again"
        assert self.files().keys() <= {"answers.jsonl", "answers.jsonl.run.json", "answers.jsonl.lock"}


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path / "run")


def forked(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    return child


def with_failures(case):
    """A complete run in which every third row failed. The log keeps the others."""
    assert case.run(failing=range(0, 60, 3)).errors == 20
    case.log.write_text("".join(f"{row}\n" for row in case.taken() if row % 3))


def test_a_finished_run_does_no_work_and_changes_nothing(case):
    case.run()
    case.assert_complete()
    before = case.files()
    assert run_with(None, ITEMS, SETTINGS, case.output).rows == 60
    assert case.files() == before


@pytest.mark.parametrize("retry", [False, True])
def test_kill_at_random_moments(tmp_path, monkeypatch, retry):
    monkeypatch.setattr(store, "_JOURNAL_BYTES", 0)
    rng = random.Random(0)

    def until_line(case, left):
        def count(frame, event, argument):
            nonlocal left
            if frame.f_code.co_filename != store.__file__:
                return None
            left -= 1
            if not left:
                os.kill(os.getpid(), signal.SIGKILL)
            return count

        sys.settrace(count)
        case.run(retry=retry)

    kills = 0
    for trial in range(6):
        case = Case(tmp_path / str(trial))
        if retry:
            with_failures(case)
        # Counting the lines that the store executes makes the moments repeatable.
        for attempt in range(1, 100):
            child = forked(lambda: until_line(case, rng.randrange(1, 400 * attempt)))  # noqa: B023
            child.join()
            rng.random()
            assert child.exitcode in (0, -signal.SIGKILL)
            if not child.exitcode:
                break
            kills += 1
        case.assert_complete()
    assert kills > 16


@pytest.mark.parametrize("retry", [False, True])
def test_a_full_disk(case, retry):
    """A limit on file size cuts a write short and then fails, as a full disk does."""

    def limited(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            case.run(retry=retry)
        except OSError as error:
            sys.exit(3 if error.errno == errno.EFBIG and "the same command resumes" in str(error) else 4)

    if retry:
        with_failures(case)
    for size in range(50, 3600, 311):
        child = forked(lambda: limited(size))  # noqa: B023
        child.join()
        assert child.exitcode == 3
    case.run(retry=retry)
    case.assert_complete()


def test_a_line_torn_at_any_byte_costs_only_that_row(case):
    case.run()
    whole = case.output.read_bytes()
    for cut in range(1, len(whole.splitlines()[-1]) + 2):
        case.output.write_bytes(whole[:-cut])
        case.log.write_text("")
        case.run()
        assert case.output.read_bytes() == whole
        assert case.taken() == ([] if cut == 1 else [59])


def test_rows_ahead_of_their_turn_outlive_a_torn_journal(case):
    case.interrupt(5)
    assert not case.output.read_bytes()
    with beside(case.output, "journal").open("ab") as file:
        file.write(b'9 {"id": 9, "contraf')
    case.interrupt(20)
    case.run()
    case.assert_complete()


def test_errors_stay_until_they_are_retried(case):
    with_failures(case)
    assert case.run().first_error == "line 1: no"
    case.interrupt(5, retry=True)
    assert case.run().errors == 15
    assert case.run(retry=True).errors == 0
    case.assert_complete()


def test_a_failed_row_may_be_corrected(case):
    assert case.run([*ITEMS[:9], Item({}, InputError("malformed"), 10), *ITEMS[10:]]).errors == 1
    with pytest.raises(InputError, match="line 10 has changed"):
        case.run()
    case.run(retry=True)
    case.run()
    case.assert_complete()


def test_a_second_run_is_refused(case, tmp_path):
    def hold(groups):
        yield from islice(Echo(case.log)(groups), 20)
        (tmp_path / "holding").touch()
        signal.pause()

    first = forked(lambda: run_with(hold, ITEMS, SETTINGS, case.output, label=None))
    try:
        while first.is_alive() and not (tmp_path / "holding").exists():
            time.sleep(0.01)
        (tmp_path / "alias").symlink_to(case.output)
        for output in (case.output, tmp_path / "alias"):
            with pytest.raises(InputError, match="another run is writing"):
                run_with(None, ITEMS, SETTINGS, output)
    finally:
        first.kill()
        first.join()
    case.run()
    case.assert_complete()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": {**SETTINGS, "method": {"name": "vcd", "alpha": 2}}}, "method.alpha = 1.0, not 2"),
        ({"settings": {**SETTINGS, "revision": "def"}}, 'revision = null, not "def"'),
        ({"loaded": {"commit": "def"}}, 'commit = "abc", not "def"'),
        ({"items": ITEMS[::-1]}, "line 60 has changed"),
        ({"items": ITEMS[::-1], "retry": True}, "line 60 has changed"),
        ({"items": ITEMS[:-1]}, "had 60 rows, and now has 59"),
        ({"items": [*ITEMS, ITEMS[0]], "retry": True}, "now has 61"),
        ({"items": [*ITEMS[:-1], ITEMS[0]]}, "an unanswered row has changed"),
        ({"items": [Item({"contrafuse": 1}, ITEMS[0].task)]}, "row 1 of the input has a field"),
        ({"items": []}, "no rows"),
    ],
)
def test_another_run_is_not_mixed_in(case, change, message):
    case.interrupt(20)
    before = case.files()
    with pytest.raises(InputError, match=message):
        case.run(**change)
    assert case.files() == before


def test_pinning_the_stored_commit_resumes(case):
    case.interrupt(20)
    case.run(settings={**SETTINGS, "revision": "abc"})
    case.assert_complete()


def test_naming_the_stored_dtype_resumes(case):
    loaded = {"dtype": "float16"}
    case.interrupt(20, settings={"dtype": None}, loaded=loaded)
    with pytest.raises(InputError, match='dtype = null, not "float32"'):
        case.run(settings={"dtype": "float32"}, loaded=loaded)
    case.run(settings={"dtype": "float16"}, loaded=loaded)
    case.assert_complete()


@pytest.fixture
def with_images(tmp_path):
    """Two rows about each of three files, which stand behind an image that is no file."""
    for n in range(3):
        (tmp_path / f"{n}.png").write_text(f"picture {n}")
    asked = (zoo.conversation("?", "data:,", tmp_path / f"{n % 3}.png") for n in range(6))
    return [Item({"id": n}, Task(messages), n + 1) for n, messages in enumerate(asked)]


@pytest.mark.parametrize("retry", [False, True])
@pytest.mark.parametrize("answered", [1, 2], ids=["in the journal", "in the output"])
def test_a_changed_image_is_refused_once_it_has_an_answer(case, with_images, tmp_path, answered, retry):
    case.interrupt(answered, items=with_images)
    before = case.files()
    (tmp_path / "0.png").write_text("picture 9")
    with pytest.raises(InputError, match=r"the image '.*0\.png' of line [14] has changed"):
        case.run(with_images, retry=retry)
    assert case.files() == before
    (tmp_path / "0.png").write_text("picture 0")
    (tmp_path / "1.png").write_text("not asked about yet")
    assert case.run(with_images).rows == len(case.taken()) == 6


def test_answers_outlive_their_images(case, with_images, tmp_path):
    case.run(with_images)
    (tmp_path / "0.png").unlink()
    assert run_with(None, with_images, SETTINGS, case.output).errors == 0


def test_a_run_saved_without_image_digests_resumes(case, with_images):
    case.run(with_images)
    case.output.write_text('{"id": 0, "contrafuse": {"text": "Yes"}}\n')
    case.run(with_images)
    first, second, *_ = (row.result for row in read_results(case.output))
    assert first == {"text": "Yes"}
    assert second["image_sha256"] == [None, hashlib.sha256(b"picture 1").hexdigest()[:16]]


def test_an_output_that_an_editor_saved_loses_no_answer(case):
    case.run()
    whole = case.output.read_bytes()
    case.output.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n") + b"\r\n \r\n")
    case.run()
    case.assert_complete()
    for saved in (whole.replace(b"\n", b"\r"), whole.replace(b"\n", b"\n\n")):
        case.output.write_bytes(saved)
        with pytest.raises(InputError, match="not a row that contrafuse wrote"):
            case.run()
        assert case.output.read_bytes() == saved


def test_a_run_that_no_model_answered_binds_no_settings(case):
    case.interrupt(0, settings={"model": "misspelt"})
    case.run()
    case.assert_complete()


@pytest.mark.parametrize("content", [b"notes", b'{"id": 0}\n', b'{"id": 0}'])
@pytest.mark.parametrize("stale_manifest", [False, True])
def test_a_stranger_file_is_left_alone(case, content, stale_manifest):
    if stale_manifest:
        case.run()
    case.output.write_bytes(content)
    with pytest.raises(InputError, match="name another output"):
        case.run()
    assert case.output.read_bytes() == content


def test_deleting_the_output_starts_again(case):
    case.interrupt(20, settings={}, failing=range(60))
    case.output.unlink()
    case.log.write_text("")
    case.run()
    case.assert_complete()


def test_fields_survive_whatever_they_hold(case):
    fields = {"text": "\ud800 \u2028 \x1b[2J \x9b 猫\n", "n": 10**30, "deep": [{"a": None}], "": 0.1}
    case.run([(fields, ITEMS[0].task)])
    assert [row.fields for row in read_results(case.output)] == [fields]
    assert case.output.read_text(encoding="utf-8")[:-1].isprintable()


def test_format_1_stays_readable(case):
    case.output.write_text('{"id": 3, "contrafuse": {"text": "Yes"}}\n{"id": 4, "contr')
    stored = {"format": 1, "settings": {"seed": 0}, "rows": 2, "input_sha256": "00", "loaded": {}}
    Manifest.path(case.output).write_text(json.dumps(stored))
    assert Manifest.read(case.output) == Manifest({"seed": 0}, 2, "00", {})
    assert [(row.fields, row.result) for row in read_results(case.output)] == [({"id": 3}, {"text": "Yes"})]
    Manifest.path(case.output).write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="upgrade contrafuse"):
        case.run()


def test_memory_is_flat_once_the_window_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "WINDOW_ROWS", 50)

    def peak(count):
        case, path = Case(tmp_path / str(count)), tmp_path / "requests.json"
        path.write_text(
            json.dumps([{"image": f"data:,{n % 20}", "prompt": "?" * 1000} for n in range(count)])
        )
        tracemalloc.start()
        try:
            assert case.run(lambda: Requests(tmp_path).items(path)).errors == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1600) < peak(400) + 200_000  # keeping the prompts alone would take 1,200,000 more
