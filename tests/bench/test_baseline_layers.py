"""The baseline's DoLa and DeCo."""

import math

import pytest
import torch
import zoo

from contrafuse import DeCo, DoLa
from contrafuse.bench import baseline
from contrafuse.bench.baseline import formulas

MESSAGES = zoo.conversation("Describe this image.", zoo.picture(0))


def logits(*probabilities):
    return torch.tensor(probabilities).log()


def test_default_blocks():
    assert formulas.blocks(DoLa(), 32) == [15, 17, 19, 21, 23, 25, 27, 29]
    assert formulas.blocks(DeCo(), 32) == list(range(19, 28))
    assert formulas.blocks(DeCo(), 30) == list(range(18, 26))
    assert formulas.blocks(DeCo(), 3) == [2]


def test_dola_of_a_worked_example():
    """The usual Jensen-Shannon divergence, with its arguments the other way round, takes the first block."""
    p, early, distances = [0.9, 0.1], [[0.6, 0.4], [0.9999, 0.0001]], []
    scores = formulas.dola(logits(*p) + 3, logits(*early) - 2, distances)
    assert scores.exp().tolist() == pytest.approx([0.9 / 0.9999, 1000], rel=1e-4)
    # The divergences are 0.0923 + 0.0499 and 0.0167 + 0.2624.
    assert distances == pytest.approx([0.137], abs=1e-3)


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept", "slack"),
    [(4, 0.7, [1, 3], 0.1), (4, 0.82, [0, 1, 3], 0.02), (2, 0.9, [1, 3], 0.4), (9, 0.0, [1], 0.5)],
)
def test_decos_candidates(top_k, top_p, kept, slack):
    distances = []
    mask = formulas.nucleus(logits(0.15, 0.5, 0.05, 0.3), top_k, top_p, distances)
    assert (mask.nonzero()[:, 0].tolist(), min(distances)) == (kept, pytest.approx(slack, abs=1e-6))


def test_a_tie_at_the_end_of_decos_prefix_goes_to_the_lower_id_and_has_no_slack():
    distances = []
    assert formulas.nucleus(logits(0.2, 0.6, 0.2), 3, 0.7, distances).tolist() == [True, True, False]
    assert min(distances) == 0


def test_deco_of_a_worked_example():
    """The first block is the surest, but of a token that is no candidate."""
    main, early, distances = torch.tensor([2.0, 1.0, 0.0]), logits([0.1, 0.1, 0.8], [0.2, 0.5, 0.3]) + 1, []
    scores = formulas.deco(main, early, torch.tensor([True, True, False]), 0.6, distances)
    assert scores[:2].tolist() == pytest.approx(
        [2 + 0.3 * (1 + math.log(0.2)), 1 + 0.3 * (1 + math.log(0.5))]
    )
    assert distances == pytest.approx([math.log(5)])


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "mllama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    ("method", "blocks"),
    [(DoLa(), [2, 4]), (DoLa(layers=(-1,)), [5]), (DeCo(), [4, 5]), (DeCo(layers=(0, 2), top_p=0.6), [0, 2])],
    ids=["dola", "dola-last", "deco", "deco-early"],
)
def test_scores_come_from_the_blocks_outputs(family, method, blocks, request):
    model, processor = zoo.load(family)
    decoder, outputs, contested = model.get_decoder(), [], set()
    for block in blocks:
        hook = decoder.layers[block].register_forward_hook(lambda _, __, output: outputs.append(output))
        request.addfinalizer(hook.remove)
    steps = baseline.generate(model, processor, MESSAGES, method, 16, explain=True).steps
    assert not decoder.norm._forward_pre_hooks

    with torch.inference_mode():
        states = torch.stack([(out[0] if isinstance(out, tuple) else out)[0, -1] for out in outputs])
        lenses = model.lm_head(decoder.norm(states) if method.name == "deco" else states).split(len(blocks))
    for step, early in zip(steps, lenses, strict=True):
        main, distances = step.logits["main"], []
        if method.name == "dola":
            kept = main.softmax(0) >= 0.1 * main.softmax(0).max()
            scores = formulas.dola(main, early, distances)
        else:
            kept = formulas.nucleus(main, 20, method.top_p, distances)
            scores = formulas.deco(main, early, kept, 0.6, distances)
        contested.add(rivals := bool(kept.sum() > 1))
        expected = (scores if rivals else main).masked_fill(~kept, -math.inf)
        torch.testing.assert_close(step.scores, expected, atol=1e-3, rtol=0)
        assert step.triggered and (not rivals or step.slack <= min(distances) + 1e-4)
    assert True in contested and (False in contested or method == DeCo())


def test_what_has_no_definition_or_cannot_be_compiled_is_refused_by_name():
    model, processor = zoo.load("llava")
    with pytest.raises(ValueError, match="deco has no rule for candidates"):
        baseline.choose(model, processor, MESSAGES, ["yes", "no"], DeCo())
    with pytest.raises(ValueError, match="cannot read the last block for dola"):
        baseline.decode_batched(model, {}, DoLa(layers=(1, -1)), 1, compiled=True)
