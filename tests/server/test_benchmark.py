import json

import pytest
import zoo
from typer.testing import CliRunner

from contrafuse import InputError
from contrafuse.bench.cli import app


def test_the_server_and_the_engine_do_equal_work(tiny_checkpoint, tmp_path):
    photos = [tmp_path / f"{seed}.jpg" for seed in range(5)]
    for seed, photo in enumerate(photos):
        zoo.picture(seed).save(photo)
    options = ["--model", tiny_checkpoint, "--clients", 2, "--no-transformers", "--max-new-tokens", 3]

    def command(images):
        words = ["serve", *images, *options, "-o", tmp_path / "out.json"]
        CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    with pytest.raises(InputError, match="give 5 different ones"):
        command(photos[:1] * 5)
    command(photos)
    stored = (tmp_path / "out.json").read_text()
    alone, served = json.loads(stored)["rows"]
    assert (alone["prompt_tokens"], alone["tokens"], alone["requests"]) == (served["prompt_tokens"], 3, 4)
    assert served["tokens"] == 3 and str(tmp_path.parent) not in stored
