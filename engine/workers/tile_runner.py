"""Gets a prompt's image features a few tiles at a time, so that decoding can go on in between."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..errors import NotFiniteError
from ..prompts.prompt import Prompt
from .feature_cache import FeatureCache
from .forward_batch import Features
from .vision import TiledEncoder
from .worker import Encoding, Usage


class TileRunner:
    """The tower never sees a tile whose features are kept, whichever images it came with before."""

    def __init__(
        self, encoder: TiledEncoder, cache: FeatureCache, like: Tensor, together: int | None
    ) -> None:
        """Features get the dtype and device of `like`. One call of the tower takes up to `together` tiles."""
        self._encoder, self._cache, self._like, self._together = encoder, cache, like, together

    def encode(self, features: Features, prompt: Prompt, budget: int, usage: Usage) -> int:
        """Runs the tower on at most `budget` of the tiles that are missing, and returns how many it took."""
        assert prompt.images
        keys = self._encoder.keys(prompt.images)
        missing = self._missing(features, keys)
        taken = list(missing)[: max(budget, 0)]
        size = self._together or len(keys)
        for some in (taken[start : start + size] for start in range(0, len(taken), size)):
            with self._cache.timed(usage):
                encoded = self._encoder.encode(prompt.images.inputs, [missing[key] for key in some])
            _keep([(features, key) for key in some], encoded)
        if len(taken) == len(missing):
            self._complete(features, prompt, list(keys.values()))
            usage.vision_passes += features.encoded
        return len(taken)

    def encode_together(self, encodings: Sequence[Encoding], budget: int) -> int:
        """Does the same for several prompts, in one call for each kind of tile. `encode` completes each."""
        kinds: dict[Hashable, list[tuple[Encoding, list[bytes], dict[str, Tensor]]]] = defaultdict(list)
        taken: set[bytes] = set()
        for encoding in encodings:
            features, images, _ = encoding
            missing = self._missing(features, self._encoder.keys(images))
            keys = [key for key in missing if key not in taken][: budget - len(taken)]
            if keys and (selected := self._encoder.select(images.inputs, [missing[key] for key in keys])):
                kinds[self._encoder.kind(images.inputs, selected)].append((encoding, keys, selected))
                taken.update(keys)
        for group in kinds.values():
            members, _, parts = zip(*group, strict=True)
            joined = {
                name: torch.cat([part[name] for part in parts], self._encoder.axis) for name in parts[0]
            }
            places = [(encoding.features, key) for encoding, keys, _ in group for key in keys]
            with self._cache.timed(*{id(one.usage): one.usage for one in members}.values()):
                encoded = self._encoder.encode({**members[0].images.inputs, **joined}, [*range(len(places))])
            _keep(places, encoded)
        return len(taken)

    def _missing(self, features: Features, keys: dict[int, bytes]) -> dict[bytes, int]:
        """Takes the tiles that are kept, and returns the number of each of the others by its key."""
        features.tiles |= {key: kept for key in keys.values() if (kept := self._cache.get(key)) is not None}
        return {key: tile for tile, key in keys.items() if key not in features.tiles}

    def _complete(self, features: Features, prompt: Prompt, keys: list[bytes]) -> None:
        assert prompt.images
        value = self._encoder.join(prompt.images.inputs, [features.tiles[key] for key in keys]).to(self._like)
        if not value.isfinite().all():  # before they can reach a prefix that another request shares
            raise NotFiniteError("image features")
        for key, tile in features.tiles.items():
            self._cache.put(key, tile)
        features.value, features.tiles, features.pending = value, {}, False


def _keep(places: Sequence[tuple[Features, bytes]], encoded: Sequence[Tensor]) -> None:
    for (features, key), tile in zip(places, encoded, strict=True):
        # It is a copy, since a view would keep the memory of its neighbours.
        features.tiles[key], features.encoded = tile.clone(), True
