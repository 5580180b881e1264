"""Past each stated limit, the real command says so, with too little memory to have tried."""

import json
import multiprocessing
import os
import re
import resource
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import zoo
from request_files import write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is measured from /proc")

HEADROOM = 400 * 2**20
SPARSE = 8 * 2**30


def capped(arguments):
    """A fork with room for what it has loaded and `HEADROOM` more. Its errors go to a file."""
    from contrafuse.cli import main

    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + HEADROOM, used + HEADROOM))
    with pytest.raises(MemoryError):
        bytearray(2 * HEADROOM)
    sys.argv = ["contrafuse", *arguments]
    with Path("said").open("w") as sys.stderr:
        main()


@pytest.fixture(scope="module")
def server(tiny_checkpoint):
    """One fresh process pays for the imports, and forks for each command."""
    quiet = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
    environment = os.environ | quiet | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", __file__, tiny_checkpoint]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield process


@pytest.fixture
def run(server, tmp_path):
    """Answers `requests` in the test's folder. Gives the exit status and the last line of errors."""
    zoo.picture(0).save(tmp_path / "a.png")

    def run(*rows, options=()):
        if rows:
            write_rows(tmp_path / "requests", [{"image": "a.png", "prompt": "What?", **row} for row in rows])
        print(json.dumps([str(tmp_path), *options]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return status, (tmp_path / "said").read_text().splitlines()[-1]

    return run


def test_an_ordinary_request_fits_under_the_cap(run):
    assert run({}) == (0, "1 of 1 rows answered in answers · 1 cut off by --max-new-tokens")


def test_pixels_in_an_image(run, tmp_path):
    """A whole, valid bitmap, in a sparse file."""
    side = 13_380
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 0, 54, 40, side, side, 1, 24)
    (tmp_path / "big.bmp").write_bytes(header)
    os.truncate(tmp_path / "big.bmp", len(header) + 3 * side * side)
    status, said = run({"image": "big.bmp"})
    assert status == 1
    assert re.search(r"line 1: .*big\.bmp.*179024400 pixels.*limit of 178956970 pixels; scale it down", said)


def test_images_in_a_request(run, tmp_path):
    zoo.picture(0).resize((2000, 2000)).save(tmp_path / "a.jpg")
    status, said = run({"image": ["a.jpg"] * 257})
    assert (status, said.partition("line 1: ")[2]) == (1, "the request has 257 images; the limit is 256")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (3_000, "tokens, but the model's context holds 2,048"),
        (5_000_000, "far more than the model's context"),
    ],
)
def test_tokens_of_text(run, words, cause):
    status, said = run({"prompt": "q z " * words})
    assert status == 1 and cause in said


def test_tokens_of_images(run, tmp_path):
    """As many as are allowed, which would take 1 GB to decode."""
    zoo.picture(0).resize((1000, 1000)).save(tmp_path / "a.jpg")
    status, said = run({"image": ["a.jpg"] * 256}, options=["--processor", 'size={"longest_edge": 256}'])
    assert status == 1
    assert re.search(r"of the 256 images take [\d,]+ tokens, but the model's context holds 2,048", said)


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b'{"image": "', b"x"), (b'[{"image": "', b"x"), (b"image\n", b"x"), (b'image\n"', b"x" * 1023 + b"\n")],
    ids=["JSON lines", "JSON array", "CSV", "CSV with an open quote"],
)
def test_bytes_in_a_row(run, tmp_path, start, filler):
    path = tmp_path / "requests"
    path.write_bytes(start + filler * (65 * 2**20 // len(filler)))
    os.truncate(path, SPARSE)
    status, said = run()
    path.unlink()
    assert status == 2
    assert re.match(r"error: requests, line [12]: the row is over the limit of 33,554,432 bytes", said)


if __name__ == "__main__":
    import contrafuse.datasets.running  # noqa: F401

    zoo.load("idefics3")  # imports what loading needs
    for line in sys.stdin:
        folder, *options = json.loads(line)
        os.chdir(folder)
        arguments = ["run", "requests", "-o", "answers", "--model", sys.argv[1], "--max-new-tokens", "2"]
        child = multiprocessing.get_context("fork").Process(
            target=capped, args=([*arguments, "--method", "plain", *options],)
        )
        child.start()
        child.join()
        print(child.exitcode, flush=True)
