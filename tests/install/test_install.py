"""Installing as a stranger would, outside the checkout. Run with `make test-install`.

Each environment is new, but sees this one's dependencies, so that torch is not installed four times.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import zoo
from servers import asking, serving

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The tracked files as they are now, as a git URL, an sdist, and a wheel built from that."""
    clone, dist = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("dist")
    for name in run("git", "ls-files", cwd=ROOT).stdout.splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "test"],
    ):
        run("git", *command, cwd=clone)
    run(sys.executable, "-P", "-m", "build", "--outdir", dist, clone)
    return {
        "git": f"git+file://localhost{clone}",  # With an extra, older pips need a host.
        "sdist": next(dist.glob("*.tar.gz")),
        "wheel": next(dist.glob("*.whl")),
    }


def ask_after_installing(source, folder, model, without=(), **environment):
    libraries = folder / "libraries"
    libraries.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("contrafuse", *without)):
            (libraries / entry.name).symlink_to(entry)
    run(sys.executable, "-m", "venv", folder / "venv")
    (next((folder / "venv").glob("lib/*/site-packages")) / "libraries.pth").write_text(str(libraries))
    options = {
        "cwd": folder,
        "env": {**os.environ, **environment, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"},
    }
    run(
        folder / "venv/bin/pip",
        "install",
        "--no-cache-dir",
        *["--no-deps"] * bool(without),
        source,
        **options,
    )
    zoo.picture(0).save(folder / "photo.png")
    arguments = [
        "photo.png",
        "What is it?",
        "--model",
        model,
        "--dtype",
        "float32",
        "--max-new-tokens",
        "6",
        "--json",
    ]
    done = run(folder / "venv/bin/contrafuse", "ask", *arguments, **options)
    return json.loads(done.stdout), done.stderr


@pytest.fixture(scope="module")
def tokens(engine_for):
    return (
        engine_for().chat(zoo.conversation("What is it?", zoo.picture(0)), "htdc", max_new_tokens=6).token_ids
    )


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_it_answers_and_serves_on_the_native_backend(sources, tmp_path, tiny_checkpoint, tokens, kind):
    source = f"contrafuse[serve] @ {sources[kind] if kind == 'git' else sources[kind].as_uri()}"
    reply, _ = ask_after_installing(source, tmp_path, tiny_checkpoint)
    assert (reply["backend"], reply["token_ids"]) == ("native", tokens)
    with serving(tiny_checkpoint, tmp_path, python=tmp_path / "venv/bin/python") as server:
        status, body = server.post({"messages": asking("What is it?", 0), "max_tokens": 6})
    assert (status, body["choices"][0]["message"]["content"]) == (200, reply["text"])


def test_it_answers_without_a_compiler_and_without_triton(sources, tmp_path, tiny_checkpoint, tokens):
    missing = {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    reply, notes = ask_after_installing(sources["sdist"], tmp_path, tiny_checkpoint, ["triton"], **missing)
    assert (reply["backend"], reply["token_ids"]) == ("torch", tokens)
    assert notes.count("without a C++ compiler") == 1
