"""The baseline's attention edits, against worked examples and an attention that is written out."""

import math

import pytest
import torch
import zoo
from agreement import tokenized, uncached_logits
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from contrafuse import HTDC, PAI, TPCD, Combined, Devils, Plain
from contrafuse.bench import baseline
from contrafuse.bench.baseline import formulas
from contrafuse.bench.baseline.edit import Edit

STEPS = 8
MESSAGES = zoo.conversation("Which?", zoo.picture(1), zoo.picture(2, (24, 40)))
BOOST = PAI(alpha=0, beta=0, boost=0.7)


@pytest.fixture
def edited_logits(monkeypatch):
    """`uncached_logits` with the edit written into the attention, one query at a time."""

    def edited_logits(model, prompt, tokens, edit, blocks):
        sdpa, ids = ALL_ATTENTION_FUNCTIONS["sdpa"], prompt["input_ids"][0]
        image = (ids == model.config.image_token_id).nonzero()[:, 0]
        edited = [getattr(model.get_decoder().layers[block], "self_attn", None) for block in blocks]

        def attend(module, query, key, value, attention_mask, **options):
            output, _ = sdpa(module, query, key, value, attention_mask, **options)
            if module not in edited:
                return output, None
            key, value = (x[0].repeat_interleave(query.shape[1] // x.shape[1], 0) for x in (key, value))
            for at in range(len(ids) - 1, query.shape[2]):
                scores = torch.einsum("hd,hjd->hj", query[0, :, at], key) * options["scaling"]
                sizes = scores[:, image].abs()
                scores[:, image] += (
                    edit.alpha * sizes.mean(0) if edit.name == "devils" else edit.boost * sizes
                )
                scores[:, at + 1 :] = -math.inf
                if window := options.get("sliding_window"):
                    scores[:, : max(at + 1 - window, 0)] = -math.inf
                output[0, at] = torch.einsum("hj,hjd->hd", scores.softmax(1), value)
            return output, None

        with monkeypatch.context() as patch:
            patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", attend)
            return uncached_logits(model, prompt, tokens)

    return edited_logits


@pytest.mark.parametrize(
    ("method", "image_scores"), [(Devils(alpha=0.5), [3.5, -2.5]), (PAI(boost=0.5), [3.0, -2.0])]
)
def test_a_worked_example(method, image_scores):
    """Two heads score an image key 2 and −4, and a text key 1 and −2. Only the image's value is not 0."""
    model = zoo.load("llava")[0]
    edit = Edit(model, method, torch.tensor([[model.config.image_token_id, 0]]))
    query, key, value = (torch.tensor(x) for x in ([2.0, -4.0], [2.0, 1.0], [1.0, 0.0]))
    with edit.applied(0):
        output, _ = edit._attend(
            None, query.view(1, 2, 1, 1), key.view(1, 1, 2, 1), value.view(1, 1, 2, 1), None, scaling=0.5
        )
    torch.testing.assert_close(
        output.flatten(), (torch.tensor(image_scores) - torch.tensor([1, -2])).sigmoid()
    )


def test_default_blocks():
    assert formulas.blocks(Devils(), 32) == list(range(5, 18))
    assert formulas.blocks(Devils(), 30) == list(range(5, 17))
    assert formulas.blocks(PAI(), 32) == list(range(2, 32))
    assert formulas.blocks(Devils(layers=(-1, 0, 5)), 6) == [0, 5]


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen3_vl", "glm4v", "gemma3", "qwen3_5"])
@pytest.mark.parametrize(
    ("edit", "blocks"), [(Devils(), [1, 2]), (BOOST, [2, 3, 4, 5])], ids=["devils", "pai"]
)
def test_an_edit_is_the_definitions(edited_logits, family, edit, blocks):
    model, processor = zoo.load(family)
    prompt = tokenized(processor, MESSAGES)
    trace = baseline.decode(model, {"main": prompt}, edit, STEPS, explain=True)
    logits = torch.stack([step.scores for step in trace.steps])
    torch.testing.assert_close(
        logits, edited_logits(model, prompt, trace.token_ids, edit, blocks), atol=1e-3, rtol=0
    )
    assert (logits - uncached_logits(model, prompt, trace.token_ids)).abs().max() > 0.1


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
@pytest.mark.parametrize(
    "contrast", [TPCD(), PAI(boost=0), HTDC(trigger="random", random_rate=0.3)], ids=lambda m: m.name
)
def test_a_combined_edit_reaches_every_branch_and_its_catch_ups(edited_logits, family, contrast):
    model, processor = zoo.load(family)
    method = Combined(Devils(layers=(0, 3)), contrast)
    inputs = baseline.branch_inputs(processor, MESSAGES, method)
    trace = baseline.decode(model, inputs, method, 12, explain=True, seed=0)
    assert list(inputs) == list(baseline.branch_inputs(processor, MESSAGES, contrast))
    assert contrast.name != "htdc" or [step.triggered for step in trace.steps[:5]] == [0, 0, 0, 1, 0]
    for name, prompt in inputs.items():
        used = [at for at, step in enumerate(trace.steps) if name in step.logits]
        torch.testing.assert_close(
            torch.stack([trace.steps[at].logits[name] for at in used]),
            edited_logits(model, prompt, trace.token_ids, method.edit, [0, 3])[used],
            atol=1e-3,
            rtol=0,
        )


def test_candidates_are_scored_under_the_edit(edited_logits):
    model, processor = zoo.load("llava")
    texts, prompt, totals = ["a red dog", "12"], tokenized(processor, MESSAGES), []
    for text in texts:
        ids = processor.tokenizer.encode(text, add_special_tokens=False)
        log_probs = edited_logits(model, prompt, ids, Devils(), [1, 2]).log_softmax(1)
        totals.append(log_probs[range(len(ids)), ids].sum())
    forms = {text: [text] for text in texts}
    choice = baseline.choose(model, processor, MESSAGES, texts, Combined(Devils(), Plain()), forms=forms)
    assert list(choice.scores.values()) == pytest.approx(
        torch.stack(totals).log_softmax(0).tolist(), abs=1e-3
    )


def test_eager_attention_gives_the_same_edit():
    model, processor = zoo.build("llava")
    model.set_attn_implementation("eager")
    eager, sdpa = (
        baseline.generate(own, processor, MESSAGES, PAI(), STEPS, explain=True).steps[-1].logits
        for own in (model, zoo.load("llava")[0])
    )
    torch.testing.assert_close(eager, sdpa, atol=1e-3, rtol=0)


def test_the_model_is_left_as_it_was_even_after_a_fault():
    model, processor = zoo.load("llava")

    def state():
        configs = [module.config for module in model.modules() if hasattr(module, "config")]
        return [(id(config), config._attn_implementation) for config in configs], {**ALL_ATTENTION_FUNCTIONS}

    before = state()
    baseline.generate(model, processor, MESSAGES, Devils(), 2)
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        baseline.generate(model, processor, MESSAGES, Devils(), 2)
    assert state() == before


def test_what_cannot_be_edited_is_refused_by_name():
    with pytest.raises(ValueError, match="devils edits image keys, and mllama has none"):
        baseline.generate(*zoo.load("mllama"), MESSAGES, Devils(), 1)
    with pytest.raises(ValueError, match="compiled loop cannot edit attention for pai"):
        baseline.decode_batched(zoo.load("llava")[0], {}, PAI(), 1, compiled=True)
