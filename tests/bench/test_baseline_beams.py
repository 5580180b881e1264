"""The baseline's beam search, against transformers and against sums that need no cache."""

import math

import pytest
import torch
import zoo
from agreement import tokenized, uncached_logits
from transformers import RepetitionPenaltyLogitsProcessor, SuppressTokensLogitsProcessor

from contrafuse import HTDC, TPCD, VCD, Plain
from contrafuse.bench import baseline

MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
ENDS = list(range(20, 420, 6))  # so many that beams end at different steps


@pytest.mark.parametrize(
    ("family", "options", "penalty"),
    [
        *((family, {}, 1.0) for family in ("idefics3", "qwen3_vl", "mllama", "gemma3", "qwen3_5")),
        ("llava", {}, 1.4),
        ("llava", {"early_stopping": True, "length_penalty": 2.0}, 1.0),
        ("llava", {"early_stopping": "never", "length_penalty": 2.0}, 1.0),
        ("llava", {"length_penalty": -1.0}, 1.0),
    ],
)
def test_plain_beams_are_those_of_transformers(family, options, penalty):
    model, processor = zoo.load(family)
    prompt = tokenized(processor, MESSAGES)
    processors = [RepetitionPenaltyLogitsProcessor(penalty)] if penalty != 1 else []
    ours = baseline.beam_search(
        model, {"main": prompt}, Plain(), 14, 3, eos_token_ids=ENDS, processors=processors, **options
    )
    options = options | {"num_return_sequences": 3, "return_dict_in_generate": True, "output_scores": True}
    theirs = model.generate(
        **prompt, max_new_tokens=14, num_beams=3, eos_token_id=ENDS, repetition_penalty=penalty, **options
    )
    rows = theirs.sequences[:, prompt["input_ids"].shape[1] :]
    assert [list(beam.token_ids) for beam in ours.beams] == [
        row[made >= 0].tolist() for row, made in zip(rows, theirs.beam_indices, strict=True)
    ]
    assert [beam.score for beam in ours.beams] == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)
    assert ours.forward_passes == len(ours.step_s) == len(theirs.scores)


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "mllama", "qwen3_5"])
@pytest.mark.parametrize(
    "method", [TPCD(), HTDC(trigger="margin", margin=0.6, plausible_k=None, beta=0.1)], ids=lambda m: m.name
)
def test_a_beams_score_is_the_mean_of_its_contrasted_log_probabilities(family, method):
    model, processor = zoo.load(family)
    inputs = baseline.branch_inputs(processor, MESSAGES, method)
    search = baseline.beam_search(model, inputs, method, 10, 3)
    assert len({beam.token_ids for beam in search.beams}) == 3
    for beam in search.beams:
        main, *others = (uncached_logits(model, prompt, beam.token_ids) for prompt in inputs.values())
        best, second = main.topk(2).values.split(1, dim=1)
        scores = main + (2.0 if method.name == "tpcd" else 0.5) * sum(main - other for other in others)
        scores = scores.masked_fill(main < best + math.log(0.1), -math.inf)
        if method.name == "htdc":
            scores = torch.where(best - second < 0.6, scores, main)
        assert beam.score == pytest.approx(
            float(scores.log_softmax(1)[range(10), beam.token_ids].mean()), abs=1e-3
        )
    if method.name == "htdc":
        assert any(len(set(step)) == 2 for step in search.triggered)
        assert search.forward_passes < 3 * 10


def test_impossible_continuations_are_dropped_and_a_banned_mask_gives_way():
    model, processor = zoo.load("llava")
    inputs = {"main": tokenized(processor, MESSAGES)}
    greedy = baseline.decode(model, inputs, Plain(), 6).token_ids
    assert baseline.beam_search(model, inputs, VCD(beta=1.0), 6, 3).beams == [baseline.Beam(tuple(greedy), 0)]
    banned = [SuppressTokensLogitsProcessor(greedy[:1])]
    masked, plain = (
        baseline.beam_search(model, inputs, method, 1, 3, processors=banned).beams
        for method in (VCD(beta=1.0), Plain())
    )
    assert masked == plain
