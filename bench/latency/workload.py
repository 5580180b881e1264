"""The model and the requests that every entrant answers."""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import BatchFeature, GenerationConfig
from transformers.utils import logging

from contrafuse import loading
from contrafuse.cli import flags
from contrafuse.engine import Engine
from contrafuse.errors import InputError
from contrafuse.loading import device_named
from contrafuse.methods import Plain
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.plan import AS_GIVEN, Context, Method, Variant
from contrafuse.methods.registry import AnyMethod
from contrafuse.ops.select import cpu_has_bfloat16
from contrafuse.prompts.images import load_image
from contrafuse.scene import scene

from ..baseline.loop import Inputs
from ..baseline.prompts import Messages, Prompt, deferred_inputs, templating
from .settings import Settings
from .shapes import random_model

_FILLER = "we look at the picture and think about what it may show to us on this day".split()  # noqa: SIM905
_QWEN_GRID = (1, 48, 48)  # 768 × 768 pixels, which make as many tokens as LLaVA-1.5's image
_SHAPE_PROMPT_TOKENS = 600


class Workload(ABC):
    """Requests are numbered. They have equal lengths but different pixels, so a batch shares no image."""

    model: Any
    processor: Any = None

    def __init__(self, settings: Settings, wanted_tokens: int | None) -> None:
        self.settings, self.query = settings, settings.prompt
        # No end token and no defaults of the model's, so that all decode as many tokens in the same way.
        self.model.generation_config = GenerationConfig(pad_token_id=0)
        self.prompt_tokens = self._length()
        if wanted_tokens:
            self._lengthen(wanted_tokens)

    @abstractmethod
    def given(self, request: int) -> Prompt:
        """The request as the processor returns it, on the model's device."""

    @abstractmethod
    def for_baseline(self, method: Method, request: int) -> Inputs:
        """Each branch but the noised one, which every entrant derives on the clock."""

    @abstractmethod
    def for_engine(self, engine: Engine, method: AnyMethod, request: int) -> dict[str, Prompt]:
        """The branches that `generate` cannot build by itself."""

    def variants(self, method: AnyMethod) -> Iterator[Variant]:
        depth = self.model.config.get_text_config().num_hidden_layers
        context = Context(depth, checkpoint=lambda: checkpoint_id(self.model))
        for stream in [method] if isinstance(method, Method) else method.streams().values():
            yield from stream.plan(context).variants

    def placed(self, prompt: Prompt) -> Prompt:
        return dict(BatchFeature(dict(prompt)).to(self.model.device))

    def _length(self) -> int:
        return int(self.given(0)["input_ids"].shape[1])

    def _lengthen(self, wanted: int) -> None:
        if wanted < self.prompt_tokens:
            raise InputError(
                f"--prompt-tokens is {wanted}, but the prompt has {self.prompt_tokens} before any is added; "
                "ask for more, or use fewer images (--image-count) or tiles (--processor)"
            )
        words, bare = 0.0, self.prompt_tokens
        for _ in range(4):  # a word need not be one token
            added = self.prompt_tokens - bare
            words = words * (wanted - bare) / added if added else wanted - bare
            self.query = " ".join([*islice(cycle(_FILLER), round(words)), self.settings.prompt])
            self.prompt_tokens = self._length()


class Pretrained(Workload):
    def __init__(self, settings: Settings) -> None:
        assert settings.model
        originals = [load_image(image) for image in settings.images] or [scene()]
        self.images = list(islice(cycle(originals), settings.image_count))
        self.prompting = flags.prompt_options(settings.processor, settings.template)
        logging.disable_progress_bar()
        self.model, self.processor = loading.load(
            settings.model, settings.dtype, settings.device, settings.revision, settings.trust_remote_code
        )
        self._conversations: dict[tuple[int, str], Messages] = {}
        super().__init__(settings, settings.prompt_tokens)

    def conversation(self, request: int) -> Messages:
        if (request, self.query) not in self._conversations:
            first = request * len(self.images)
            images = [_stamped(image, first + at) for at, image in enumerate(self.images)]
            query = self.query if images else _numbered(self.query, request)
            self._conversations[request, self.query] = flags.conversation(images, query)
        return self._conversations[request, self.query]

    def deferred(self, method: Method, request: int) -> Inputs:
        """As `for_baseline`, but the processor runs only once a branch is needed."""
        processor = templating(self.processor, self.prompting.get("chat_template_kwargs"))
        return deferred_inputs(
            processor, self.conversation(request), method, self.prompting["processor_kwargs"]
        )

    def given(self, request: int) -> Prompt:
        return self.for_baseline(Plain(), request)["main"]

    def for_baseline(self, method: Method, request: int) -> dict[str, Prompt]:
        recipes: Mapping[str, Any] = self.deferred(method, request)
        return {name: self.placed(make()) for name, make in recipes.items() if name != "noised"}

    def for_engine(self, engine: Engine, method: AnyMethod, request: int) -> dict[str, Prompt]:
        names = [variant.name for variant in self.variants(method) if variant.image]
        if not names:
            return {}
        built = engine.branches(self.conversation(request), method, **self.prompting)
        return {name: self.placed(built[name].inputs) for name in names}


class Synthetic(Workload):
    """Random weights and pixels, and one token a word, so that branches part where real ones do."""

    def __init__(self, settings: Settings) -> None:
        assert settings.shape
        device = device_named(settings.device)
        slow = device.type == "cpu" and not cpu_has_bfloat16()
        dtype = settings.dtype or ("float32" if slow else "bfloat16")
        if dtype not in ("float32", "bfloat16", "float16"):
            raise InputError(f"unknown dtype {dtype!r}; choose from float32, bfloat16, float16")
        self.model = random_model(settings.shape, getattr(torch, dtype), device)
        usual = settings.shape != "tiny" and settings.image_count == 1 and settings.prompt == Settings.prompt
        super().__init__(settings, settings.prompt_tokens or (_SHAPE_PROMPT_TOKENS if usual else None))

    def given(self, request: int) -> Prompt:
        return self._prompt(AS_GIVEN, request)

    def for_baseline(self, method: AnyMethod, request: int) -> dict[str, Prompt]:
        return {v.name: self._prompt(v, request) for v in self.variants(method) if not v.pixels}

    def for_engine(self, engine: Engine, method: AnyMethod, request: int) -> dict[str, Prompt]:
        varied = [v for v in self.variants(method) if v != Variant(v.name, pixels=v.pixels)]
        return {variant.name: self._prompt(variant, request) for variant in varied}

    def _prompt(self, variant: Variant, request: int) -> Prompt:
        config, count = self.model.config, 0 if variant.without_image else self.settings.image_count
        generator = torch.Generator().manual_seed(2 * request + bool(variant.image))
        draw = _llava_images if config.model_type == "llava" else _qwen_images
        placeholders, images = draw(config, count, generator) if count else ([], {})
        if count and variant.pixels:
            images["pixel_values"] = variant.pixels(images["pixel_values"])
        query = variant.rewrite(self.query if self.settings.image_count else _numbered(self.query, request))
        before, after = self._tokens(f"^ {variant.system or ''} USER:"), self._tokens(f"{query} ASSISTANT:")
        ids = torch.tensor([[*before, *placeholders * count, *after]])
        if "image_grid_thw" in images:
            images["mm_token_type_ids"] = (ids == config.image_token_id).long()
        return self.placed({"input_ids": ids, "attention_mask": torch.ones_like(ids), **images})

    def _tokens(self, text: str) -> list[int]:
        config = self.model.config
        first = 1 if config.image_token_id > 100 else 101  # Mistral's special tokens come first.
        return [
            first + zlib.crc32(word.encode()) % (config.text_config.vocab_size // 3)
            for word in re.findall(r"\w+|\S", text)
        ]


def load(settings: Settings) -> Workload:
    return Synthetic(settings) if settings.shape else Pretrained(settings)


def stacked(prompts: Sequence[Prompt]) -> dict[str, Any]:
    """Requests of equal length as one batch."""
    if len({prompt["input_ids"].shape for prompt in prompts}) > 1:
        raise InputError("this tokenizer gives the requests of a batch unequal lengths; give them an image")
    return {
        name: torch.cat([prompt[name] for prompt in prompts])
        if isinstance(first, Tensor)
        else [item for prompt in prompts for item in prompt[name]]
        for name, first in prompts[0].items()
    }


def _llava_images(config: Any, count: int, generator: torch.Generator) -> tuple[list[int], dict[str, Tensor]]:
    side = config.vision_config.image_size
    pixels = torch.randn(count, 3, side, side, generator=generator)
    return [config.image_token_id] * config.image_seq_length, {"pixel_values": pixels}


def _qwen_images(config: Any, count: int, generator: torch.Generator) -> tuple[list[int], dict[str, Tensor]]:
    vision, patches = config.vision_config, _QWEN_GRID[1] * _QWEN_GRID[2]
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    tokens = [config.image_token_id] * (patches // vision.spatial_merge_size**2)
    return [config.vision_start_token_id, *tokens, config.vision_end_token_id], {
        "pixel_values": torch.randn(count * patches, width, generator=generator),
        "image_grid_thw": torch.tensor([_QWEN_GRID] * count),
    }


def _stamped(image: Image, number: int) -> Image:
    """A patch in the middle, where no crop removes it, tells the copies of an image apart."""
    if not number:
        return image
    image, (x, y) = image.copy(), (side // 2 for side in image.size)
    colour = tuple(16 * (number >> shift & 15) for shift in (0, 4, 8))
    image.paste(colour, (x, y, x + 1 + x // 16, y + 1 + y // 16))
    return image


def _numbered(query: str, request: int) -> str:
    """Without images, only the first words can keep the requests of a batch from sharing their prompt."""
    return " ".join([*f"{request:03}"[::-1], query])
