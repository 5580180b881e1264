import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from contrafuse.runtime.warpers import Draw, warp

WARPERS = {
    "none": [],
    "top-k": [TemperatureLogitsWarper(0.7), TopKLogitsWarper(50)],
    "top-k past the vocabulary": [TopKLogitsWarper(5000)],
    "top-p": [TopPLogitsWarper(0.9), MinPLogitsWarper(0.05)],
    "top-p of one token": [TopPLogitsWarper(0.0)],
    "both": [TopKLogitsWarper(20), TopPLogitsWarper(0.8)],
    "then one that names tokens": [TopKLogitsWarper(50), SuppressTokensLogitsProcessor([3, 999])],
}


@pytest.mark.parametrize("warpers", WARPERS.values(), ids=WARPERS)
@pytest.mark.parametrize("rows", [1, 3])
def test_narrowed_sampling_is_that_of_transformers(warpers, rows):
    for seed in range(20):
        scores = 3 * torch.randn(rows, 1000, generator=torch.Generator().manual_seed(seed))
        scores[0, 10 if seed % 2 else 1000 :] = -torch.inf  # a mask leaves fewer than k
        ids, given = torch.zeros(rows, 1, dtype=torch.long), scores.clone()
        expected = LogitsProcessorList(warpers)(ids, scores)
        warped = warp(warpers, ids, scores)
        assert torch.equal(warped.widened(1000), expected) and torch.equal(scores, given)
        ours, theirs = ([torch.Generator().manual_seed(seed + row) for row in range(rows)] for _ in range(2))
        drawn = [
            torch.multinomial(p, 1, generator=g).item()
            for p, g in zip(expected.softmax(1), theirs, strict=True)
        ]
        assert Draw(scores, ours).pick(warped).tolist() == drawn


def test_top_k_keeps_ties():
    scores = torch.zeros(1, 35)
    scores[0, [1, 17, 34]] = torch.tensor([3.0, 2.0, 2.0])
    kept = warp([TopKLogitsWarper(2)], torch.zeros(1, 1), scores).widened(35).isfinite()
    assert kept.nonzero()[:, 1].tolist() == [1, 17, 34]
