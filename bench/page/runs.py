"""The benchmarks behind the page. Each runs in a folder that holds the inputs under these names."""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import get_args

from contrafuse.errors import InputError

from ..latency.settings import DecoderShape

INPUTS = ("photo.jpg", "photos", "pope.json", "val2014", "llama.cpp")

_PHOTO = "--image photo.jpg --interface chat"
_TILE = f"latency {_PHOTO} --processor do_image_splitting=false"
_SHORT = "--new-tokens 32 --no-memory"
_BRIEF = f"{_SHORT} --method plain,tpcd --peer generate,loop"

RUNS = {
    "photograph": f"latency {_PHOTO} --new-tokens 128 --method plain,tpcd,htdc,vcd,icd "
    "--peer generate,batched --rounds 1 --no-memory",
    # Only for HTDC is the loop, with its lazy probes, faster than a batch.
    "photograph-htdc": f"latency {_PHOTO} --new-tokens 128 --method htdc --peer loop --rounds 1 --no-memory",
    "shell-256m": "shell photo.jpg --llama-cpp llama.cpp --rounds 2",
    "shell-500m": "shell photo.jpg --llama-cpp llama.cpp --rounds 1 "
    "--model HuggingFaceTB/SmolVLM-500M-Instruct",
    "one-tile": f"{_TILE} {_SHORT} --method plain,tpcd,htdc,vcd,icd,devils,pai,dola,deco --quantize int8 "
    "--peer generate,loop,batched --rounds 2",
    "long-prompt": f"{_TILE} {_BRIEF} --prompt-tokens 4000 --rounds 1",
    "batch-32": f"latency --image-count 0 --batch 32 {_SHORT} --method plain --peer generate",
    "sampling": f"{_TILE} {_BRIEF} --temperature 0.7 --top-p 0.9 --repetition-penalty 1.1",
    "beams": f"{_TILE} {_SHORT} --method plain --num-beams 3 --peer generate",
    "runner": f"{_TILE} {_BRIEF} --runner transformers --rounds 2",
    "2b": "latency --shape qwen3-vl-2b --new-tokens 16 --no-memory --method plain --peer generate --rounds 1",
    **{
        shape: f"latency --shape {shape} --image-count 0 --new-tokens 12 --method tpcd --peer loop "
        "--rounds 2 --no-memory"
        for shape in get_args(DecoderShape)
    },
    "text-only": f"latency --model HuggingFaceTB/SmolLM2-135M-Instruct --image-count 0 {_BRIEF}",
    "options": f"{_TILE} --no-memory --method plain,tpcd --also logprobs,submit --peer none --rounds 5",
    "missed-drafts": "latency --image-count 0 --no-memory --method plain,tpcd --temperature 5 "
    "--draft-tokens 0 --also drafts --peer none --rounds 7",
    "memory": f"{_TILE} --new-tokens 16 --method plain,tpcd,htdc,vcd --peer generate --rounds 1",
    # llama.cpp cannot be held to one tile, so all cut a photograph into five.
    "serve": "serve photos/*.jpg --llama-cpp llama.cpp --processor 'size={\"longest_edge\": 1024}'",
    "drafts": "drafts photos/*.jpg --processor do_image_splitting=false",
    "pope": "throughput pope.json --images val2014 --processor do_image_splitting=false --method tpcd "
    "--prompt-template '{prompt} Please answer this question with one word.' --baseline-rows 6",
}


def measure(name: str, inputs: Path, figures: Path) -> None:
    """Each benchmark gets a process of its own, so that none inherits another's heap or threads."""
    words = [found for word in shlex.split(RUNS[name]) for found in _expanded(word, inputs)]
    output = figures.resolve() / f"{name}.json"
    if subprocess.call([sys.executable, "-P", "-m", "contrafuse.bench", *words, "-o", output], cwd=inputs):
        raise InputError(f"the benchmark {name!r} failed, as it says above")


def _expanded(word: str, inputs: Path) -> list[str]:
    return sorted(str(path.relative_to(inputs)) for path in inputs.glob(word)) if "*" in word else [word]
