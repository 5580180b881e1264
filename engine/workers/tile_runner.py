"""Gets a prompt's image features a few tiles at a time, so that decoding can go on in between."""

from torch import Tensor

from ..errors import NotFiniteError
from ..prompts.prompt import Prompt
from .feature_cache import FeatureCache
from .forward_batch import Features
from .vision import TiledEncoder
from .worker import Usage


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
        keys, done = self._encoder.keys(prompt.images), features.tiles
        done |= {key: kept for key in keys.values() if (kept := self._cache.get(key)) is not None}
        missing = list({key: tile for tile, key in keys.items() if key not in done}.values())
        taken = missing[: max(budget, 0)]
        size = self._together or len(keys)
        for tiles in (taken[start : start + size] for start in range(0, len(taken), size)):
            with self._cache.timed(usage):
                encoded = self._encoder.encode(prompt.images.inputs, tiles)
            # These are copies, since a view would keep the memory of its neighbours.
            done |= {keys[tile]: own.clone() for tile, own in zip(tiles, encoded, strict=True)}
        if taken == missing:
            self._complete(features, prompt, list(keys.values()))
            usage.vision_passes += bool(taken)
        return len(taken)

    def _complete(self, features: Features, prompt: Prompt, keys: list[bytes]) -> None:
        assert prompt.images
        value = self._encoder.join(prompt.images.inputs, [features.tiles[key] for key in keys]).to(self._like)
        if not value.isfinite().all():  # before they can reach a prefix that another request shares
            raise NotFiniteError("image features")
        for key, tile in features.tiles.items():
            self._cache.put(key, tile)
        features.value, features.tiles, features.pending = value, {}, False
