"""What to measure. Plain data, so that the command line builds it and a fresh process can be handed it."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self, get_args

from contrafuse.decoding import GREEDY, Decoding
from contrafuse.errors import InputError

DecoderShape = Literal["gemma3-2b", "glm4v-2b", "mistral3-2b", "qwen3-vl-moe-2b", "qwen3.5-2b"]
"""These are asked without images."""
ShapeName = Literal["llava-1.5-7b", "qwen3-vl-8b", "qwen3-vl-2b", "tiny", DecoderShape]
Interface = Literal["generate", "chat"]
Quantization = Literal["int8"]
InstructionSet = Literal["avx512bf16", "avx512", "avx2", "portable"]

METHODS = ("plain", "tpcd", "tpcd-gated", "htdc", "htdc-never", "htdc-riding", "vcd", "icd")
TEXT_METHODS = ("plain", "tpcd", "tpcd-gated", "icd")
PEERS = {
    "generate": "model.generate",
    "loop": "baseline loop",
    "batched": "batched loop",
    "compiled": "batched loop, compiled",
    "llama": "llama.cpp",
}
TWINS: dict[str, dict[str, Any]] = {
    "logprobs": {"logprobs": 5},
    "submit": {"submits": True},
    "drafts": {"draft_tokens": None},
}
"""Each is the engine with one thing changed."""
SAMPLING_PEERS = ("generate", "loop")
PROMPT = "Describe this image in detail."


@dataclass(frozen=True)
class Entrant:
    """One way to answer a request: the engine, set up in some way, or a peer."""

    name: str
    kind: str
    """ "engine", or a key of `PEERS`."""
    decoding: Decoding = GREEDY
    requests: int = 1
    backend: str = "auto"
    runner: str = "auto"
    warm: bool = False
    quantize: Quantization | None = None
    draft_tokens: int | None = 0
    """None leaves it to the engine."""
    logprobs: int | None = None
    submits: bool = False

    def variant(self, note: str, **changes: Any) -> Self:
        return replace(self, name=f"{self.name}, {note}", **changes)


@dataclass(frozen=True)
class Settings:
    model: str | None = None
    shape: ShapeName | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str | None = None
    device: str | None = None
    processor: tuple[str, ...] = ()
    template: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    image_count: int = 1
    prompt: str = PROMPT
    prompt_tokens: int | None = None
    new_tokens: int = 64
    batch: int = 1
    interface: Interface = "generate"
    decoding: Decoding = GREEDY
    methods: tuple[str, ...] = METHODS
    parameters: tuple[str, ...] = ()
    trigger_rates: tuple[float, ...] = ()
    """In percent. Without any, HTDC keeps its own threshold."""
    peers: tuple[str, ...] = SAMPLING_PEERS
    twins: tuple[str, ...] = ()
    backends: tuple[str, ...] = ("auto",)
    runners: tuple[str, ...] = ("auto",)
    quantize: Quantization | None = None
    draft_tokens: int | None = 0
    instruction_set: InstructionSet | None = None
    rounds: int = 3
    warm: bool = False
    memory: bool = False

    def __post_init__(self) -> None:
        if (self.model is None) == (self.shape is None):
            raise InputError("give either --model or --shape, not both")
        if self.shape and any(
            (self.images, self.processor, self.template, self.revision, self.interface == "chat")
        ):
            raise InputError(
                "--shape has no processor, so it takes none of --image, --processor, --template-arg, "
                "--revision and --interface chat; use --model for those"
            )
        if self.shape in get_args(DecoderShape) and self.image_count:
            raise InputError(f"the shape {self.shape} is a decoder's alone; pass --image-count 0")
        if len(self.images) > self.image_count:
            raise InputError(f"--image-count is {self.image_count}, but {len(self.images)} images were given")
        if self.decoding.num_beams > 1 and self.batch > 1:
            raise InputError("--num-beams times one request at a time; leave out --batch")
        if unknown := set(self.twins) - TWINS.keys():
            raise InputError(f"--also: unknown choice {min(unknown)!r}; choose from {', '.join(TWINS)}")
        if "submit" in self.twins and (self.interface != "chat" or self.batch > 1):
            raise InputError("--also submit needs --interface chat, and takes no --batch")
        for peer in self.peers:
            if peer not in PEERS:
                raise InputError(f"unknown peer {peer!r}; choose from {', '.join(PEERS)}, or none")
            if self.decoding != GREEDY and peer not in SAMPLING_PEERS:
                raise InputError(
                    f"the peer {peer!r} neither samples nor takes a penalty or beams; use generate or loop"
                )

    def entrants(self) -> list[Entrant]:
        """Beside each engine stand the variants that isolate what batching, decoding or its caches change."""
        entrants = []
        for backend, runner, quantize in product(
            self.backends, self.runners, dict.fromkeys([None, self.quantize])
        ):
            name = "contrafuse" + (f" {backend}" if len(self.backends) > 1 else "")
            name += f" ({runner} runner)" if runner != "auto" else ""
            name += f" {quantize}" if quantize else ""
            engine = Entrant(name, "engine", self.decoding, self.batch, backend, runner)
            engine = replace(engine, quantize=quantize, draft_tokens=self.draft_tokens)
            entrants.append(engine)
            if self.batch > 1:
                entrants.append(engine.variant("one at a time", requests=1))
            if self.decoding != GREEDY:
                entrants.append(engine.variant("greedy", decoding=GREEDY))
            entrants += [engine.variant(twin, **TWINS[twin]) for twin in self.twins]
            if self.warm:  # It would draft the very answer that it has just given.
                entrants.append(engine.variant("warm", warm=True, draft_tokens=0))
        # Of the peers, only `model.generate` can take several requests at once.
        return entrants + [
            Entrant(PEERS[peer], peer, self.decoding, self.batch if peer == "generate" else 1)
            for peer in self.peers
        ]

    def without_paths(self) -> Self:
        model = self.model and public_name(self.model)
        return replace(self, model=model, images=tuple(Path(image).name[:80] for image in self.images))


def public_name(model: str) -> str:
    """A name on the Hub as it is; of a folder, only the last part."""
    return Path(model).resolve().name if Path(model).exists() else model
