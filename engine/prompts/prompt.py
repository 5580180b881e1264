"""Defines one branch's input to the model."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.noise import Noise
from .tiles import PER_TILE, digest, tile_keys


class Images:
    """Holds a prompt's `pixel_values` with their masks and grids, as they are when it is processed alone.

    A transform is applied on first use, so that a branch which never runs never pays for its pixels.
    Nobody may write to the inputs, since requests and caches share them.
    """

    def __init__(
        self,
        source: "Mapping[str, Any] | Images",
        transform: Callable[[Tensor], Tensor] | None = None,
        tokens: int = 0,
    ) -> None:
        """`tokens` is the prompt's number of image tokens. A source that is an `Images` gives its own."""
        self._source, self._transform = source, transform
        self._tokens: int = source._tokens if isinstance(source, Images) else tokens
        self._clean = source if isinstance(source, Images) and type(transform) is Noise else None
        """The images of which these are a noised copy."""
        self.untransformed: Mapping[str, Any] = source.untransformed if isinstance(source, Images) else source

    @cached_property
    def inputs(self) -> Mapping[str, Any]:
        inputs = self._source.inputs if isinstance(self._source, Images) else self._source
        if self._transform is None:
            return inputs
        pixels = inputs["pixel_values"]
        changed = self._transform(pixels.to(torch.float32, copy=True))  # it may work in place
        if changed.shape != pixels.shape:
            raise InputError(f"a pixel transform must keep the shape {tuple(pixels.shape)}")
        if type(self._transform) is not Noise:
            changed = changed.detach().clone()  # The transform may write to the tensor that it returned.
        return {**inputs, "pixel_values": changed}

    @cached_property
    def key(self) -> bytes:
        """Two keys are equal only for equal content and equally many image tokens.

        Token ids cannot tell a clean image from a noised one. The count keeps a prompt with too few image
        tokens from finding them in a cached prefix, where nothing would compare them with the pixels.
        """
        if self._clean:
            # The key is known without drawing the noise, which a cached prefix then never needs.
            return digest((self._clean.key, repr(self._transform)))
        rest = {name: value for name, value in sorted(self.inputs.items()) if name not in PER_TILE}
        shapes = [getattr(self.inputs.get(name), "shape", None) for name in PER_TILE]
        return digest((self._tokens, self.tile_keys, repr(shapes), rest))

    @cached_property
    def tile_keys(self) -> list[bytes]:
        """Two are equal only for tiles that get equal features, whichever images they are among."""
        if self._clean:  # A tile's noise depends on its place among the others.
            return [digest((self.key, at)) for at in range(len(self._clean.tile_keys))]
        return tile_keys(self.inputs)


@dataclass(frozen=True, eq=False)
class Prompt:
    """Holds one branch's unpadded tokens, and the inputs that go with them."""

    ids: tuple[int, ...]
    image_token: int | None
    images: Images | None = None
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """These have one entry for each token, [1, tokens, ...], as token types and cross-attention masks do."""

    @cached_property
    def image_positions(self) -> list[int]:
        return [at for at, token in enumerate(self.ids) if token == self.image_token] if self.images else []

    @cached_property
    def blocks(self) -> list[range]:
        """The runs of tokens of type 1, which for Gemma are each one image."""
        types, blocks, start = self.token_inputs.get("token_type_ids"), [], 0
        for kind, run in groupby(() if types is None else types[0].tolist()):
            end = start + len(list(run))
            blocks += [range(start, end)] if kind == 1 else []
            start = end
        return blocks

    def end_of_block(self, length: int) -> int:
        """Returns the least length from this one on that cuts no block in two."""
        return next((block.stop for block in self.blocks if block.start < length < block.stop), length)

    def common_prefix(self, other: Self) -> int:
        """Returns how many leading tokens are known, without making pixels, to have equal KV in both."""
        limit = min(len(self.ids), len(other.ids))
        if self is other:
            return limit
        if self.images is not other.images:
            limit = min(limit, *((p.image_positions or [0])[0] for p in (self, other) if p.images))
        return next((at for at in range(limit) if self.ids[at] != other.ids[at]), limit)

    def sharing(self, others: Iterable["Prompt"]) -> "Prompt":
        """Returns this prompt with another's `Images` object if it is equal, as `common_prefix` needs."""
        equal = (p.images for p in others if p.images and self.images and p.images.key == self.images.key)
        return replace(self, images=next(equal, self.images))

    def inputs(self) -> dict[str, Any]:
        """Returns a copy of all inputs, in the form that a processor gives."""
        ids = torch.tensor([self.ids])
        rest = {**self.token_inputs, **(self.images.inputs if self.images else {})}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **copy.deepcopy(rest)}

    def with_ids(self, ids: tuple[int, ...]) -> "Prompt":
        """Returns a prompt with these tokens and the same images.

        The n-th image token keeps its token inputs. A text token takes those of the text that
        follows as many image tokens.
        """
        if not self.token_inputs:
            return Prompt(ids, self.image_token, self.images)
        positions, blank = self.image_positions, len(self.ids)
        image_token = self.image_token if positions else None
        text = {}
        seen = 0
        for at, token in enumerate(self.ids):
            seen += token == image_token
            if token != image_token:
                text[seen] = at
        sources, seen = [], 0
        for token in ids:
            sources.append(positions[seen] if token == image_token else text.get(seen, blank))
            seen += token == image_token
        token_inputs = {
            name: torch.cat([value, torch.zeros_like(value[:, :1])], dim=1)[:, sources]
            for name, value in self.token_inputs.items()
        }
        return Prompt(ids, self.image_token, self.images, token_inputs)
