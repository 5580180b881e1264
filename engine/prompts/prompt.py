"""One branch's input to the model."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..methods.noise import Noise


class Images:
    """All of a prompt's image inputs: `pixel_values` with its masks and grids, as if processed alone.

    A transform is applied on first use, so that a branch which never runs never pays for its pixels.
    """

    def __init__(
        self, source: "Mapping[str, Any] | Images", transform: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._source, self._transform = source, transform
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
        return {**inputs, "pixel_values": changed}

    @cached_property
    def key(self) -> bytes:
        """Equal only for equal content. Token ids cannot tell a clean image from a noised one."""
        if isinstance(self._source, Images) and type(self._transform) is Noise:
            # Known without drawing the noise, which a cached prefix then never needs.
            return hashlib.sha256(self._source.key + repr(self._transform).encode()).digest()
        digest = hashlib.sha256()
        for name, value in sorted(self.inputs.items()):
            if isinstance(value, Tensor):
                digest.update(f"{name}{value.shape}{value.dtype}".encode())
                digest.update(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            else:
                digest.update(f"{name}={value!r}".encode())
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Prompt:
    """An unpadded token sequence and what goes with it."""

    ids: tuple[int, ...]
    image_token: int | None
    images: Images | None = None
    token_inputs: Mapping[str, Tensor] = field(default_factory=dict)
    """Inputs with one entry for each token, [1, tokens, ...]: token types, a cross-attention mask."""

    @cached_property
    def image_positions(self) -> list[int]:
        return [at for at, token in enumerate(self.ids) if token == self.image_token] if self.images else []

    def common_prefix(self, other: Self) -> int:
        """How many leading tokens are known, without making pixels, to have equal KV."""
        limit = min(len(self.ids), len(other.ids))
        if self.images is not other.images:
            limit = min(limit, *((p.image_positions or [0])[0] for p in (self, other) if p.images))
        return next((at for at in range(limit) if self.ids[at] != other.ids[at]), limit)

    def sharing(self, others: Iterable["Prompt"]) -> "Prompt":
        """This prompt with the very `Images` of another that has equal ones, for `common_prefix`."""
        equal = (p.images for p in others if p.images and self.images and p.images.key == self.images.key)
        return replace(self, images=next(equal, self.images))

    def inputs(self) -> dict[str, Any]:
        """A copy, in the form that a processor returns."""
        ids = torch.tensor([self.ids])
        rest = {**self.token_inputs, **(self.images.inputs if self.images else {})}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **copy.deepcopy(rest)}

    def with_ids(self, ids: tuple[int, ...]) -> "Prompt":
        """The same images among other text.

        The n-th image token keeps its token inputs. A text token takes those of the text that
        follows as many image tokens.
        """
        if not self.token_inputs:
            return Prompt(ids, self.image_token, self.images)
        twins, blank = self.image_positions, len(self.ids)
        image_token = self.image_token if twins else None
        text = {}
        seen = 0
        for at, token in enumerate(self.ids):
            seen += token == image_token
            if token != image_token:
                text[seen] = at
        sources, seen = [], 0
        for token in ids:
            sources.append(twins[seen] if token == image_token else text.get(seen, blank))
            seen += token == image_token
        token_inputs = {
            name: torch.cat([value, torch.zeros_like(value[:, :1])], dim=1)[:, sources]
            for name, value in self.token_inputs.items()
        }
        return Prompt(ids, self.image_token, self.images, token_inputs)
