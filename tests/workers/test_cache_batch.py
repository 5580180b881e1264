"""What a batched step on the transformers runner costs in memory."""

import torch
import zoo
from transformers import DynamicCache

from contrafuse.workers import cache_batch, fallback


def test_a_copy_of_one_row_leaves_the_rest_of_its_batch_behind():
    cache, batch = DynamicCache(), torch.randn(8, 2, 5, 4)
    cache.update(batch[:1], batch[:1], 0)
    cache.layers[0].keys = batch[3:4]
    keys = cache_batch.copied(cache).layers[0].keys
    assert torch.equal(keys, batch[3:4]) and keys.untyped_storage().nbytes() == keys.nbytes


def test_short_requests_are_not_padded_to_a_long_one(engine_for, monkeypatch):
    lengths, joined = [], cache_batch.joined

    def recording(caches):
        lengths.append([cache.get_seq_length() for cache in caches])
        return joined(caches)

    monkeypatch.setattr(fallback, "_FREE_PADDING", 0)
    monkeypatch.setattr(cache_batch, "joined", recording)
    conversations = [zoo.conversation(text) for text in ("Why?", "Why not?", "Say it. " * 60)]
    engine_for(runner="transformers").chat(conversations, max_new_tokens=3, min_new_tokens=3)
    assert lengths and all(len(own) == 2 and max(own) <= 2 * min(own) for own in lengths)
