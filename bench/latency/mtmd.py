"""llama.cpp on a whole request, tower included: its `llama-mtmd-cli`, with weights from its own converter."""

import re
import sys
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from contrafuse.errors import InputError

from .process import Timing, timed

_TYPES = ("bf16", "f16", "q8_0")
_TOWER = "(?:slice encoded|encoding done) in"  # Its releases use either wording.
_A_TOKEN = r"runs\s*\("
_PROGRAM, _CONVERTER = "build/bin/llama-mtmd-cli", "convert_hf_to_gguf.py"


class Setup(NamedTuple):
    decoder: str
    tower: str
    flash_attention: str

    def __str__(self) -> str:
        return f"{self.decoder} decoder, {self.tower} tower, flash attention {self.flash_attention}"


def require_built(checkout: Path, program: str = _PROGRAM) -> None:
    for name in (_CONVERTER, program):
        if not (checkout / name).is_file():
            raise InputError(f"--llama-cpp: {checkout} has no {name}; name llama.cpp's folder, and build it")


def checkpoint_folder(model: str) -> Path:
    """Returns the model's folder, without the exports for other runtimes that a repository may hold."""
    files = ["*.json", "*.txt", "*.model", "*.jinja", "*.safetensors"]
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files))


def convert(checkout: Path, model: Path, part: str, kind: str, folder: Path) -> Path:
    """Writes the "decoder" or the "mmproj", which is the tower, with this type of weights."""
    file, command = folder / f"{part}-{kind}.gguf", [sys.executable, checkout / _CONVERTER, model]
    timed([*command, "--outtype", kind, "--outfile", file, *(["--mmproj"] if part == "mmproj" else [])])
    return file


class Mtmd:
    def __init__(
        self, checkout: Path, model: Path, folder: Path, request: Sequence[str], threads: int
    ) -> None:
        """Converts the checkpoint into `folder`. `request` is the image and the prompt."""
        image, prompt = request
        self._command = [checkout / _PROGRAM, "--image", image, "-p", prompt, "-t", threads]
        self._command += ["--temp", 0, "--ignore-eos", "--perf", "--verbosity", 4]
        parts = product(("decoder", "mmproj"), _TYPES)
        self._files = {(part, kind): convert(checkout, model, part, kind, folder) for part, kind in parts}

    def answer(self, setup: Setup, tokens: int) -> Timing:
        """Its request is the total time that it reports, less the loading."""
        files = "-m", self._files["decoder", setup.decoder], "--mmproj", self._files["mmproj", setup.tower]
        seconds, _, log = timed([*self._command, *files, "-fa", setup.flash_attention, "-n", tokens])
        total, loading, tower, token = (
            _total_seconds(log, label) for label in ("total time =", "load time =", _TOWER, _A_TOKEN)
        )
        return Timing(seconds, total - loading, tower, 1e3 * token, tokens)


def fastest_setup(answer: Callable[[Setup], Timing]) -> Setup:
    """Tries each type of weights once with each attention, and takes the best type for each part."""
    trials = {(kind, flash): answer(Setup(kind, kind, flash)) for flash in ("on", "off") for kind in _TYPES}

    def seconds(setup: Setup) -> float:
        decoder, tower = (trials[kind, setup.flash_attention] for kind in (setup.decoder, setup.tower))
        return decoder.request_s - decoder.tower_s + tower.tower_s

    return min((Setup(*choice) for choice in product(_TYPES, _TYPES, ("on", "off"))), key=seconds)


def _total_seconds(log: str, label: str) -> float:
    if not (found := re.findall(rf"{label}\s*([\d.]+) ms", log)):
        raise InputError(f"llama-mtmd-cli printed no {label!r}; try another release of llama.cpp")
    return sum(map(float, found)) / 1e3
