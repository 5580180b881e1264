"""Each argument of `generate` does what it does in transformers, or is refused by name."""

import math
import threading
from collections import Counter

import pytest
import torch
import transformers as hf
import zoo
from agreement import assert_agrees, changed, expected, generated, tokenized

import contrafuse as cf

ONE = zoo.conversation("What is in the picture?", zoo.picture(0))
BATCH = [ONE, zoo.conversation("Describe this image. Answer with one word.", zoo.picture(1)), ONE]
FULL = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(scope="module")
def engine(engine_for):
    return engine_for("llava")


@pytest.fixture(scope="module")
def one(engine, device):
    return tokenized(engine.processor, ONE).to(device)


@pytest.fixture(scope="module")
def batch(engine, device):
    return tokenized(engine.processor, BATCH).to(device)


@pytest.fixture(scope="module")
def plain(engine, one):
    return engine.model.generate(**one, max_new_tokens=24)[0, -24:].tolist()


class FavoursByRow(hf.LogitsProcessor):
    """Depends on the row and on how often it has been called, as constrained decoders do."""

    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        scores[range(len(scores)), [300 + self.calls + row for row in range(len(scores))]] += 15
        return scores


class StopsByRow(hf.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores, **kwargs):
        return input_ids.shape[1] >= self.length + 2 * torch.arange(len(input_ids), device=input_ids.device)


def arguments(plain, length, tokenizer):
    return {
        "max_length": {"max_new_tokens": None, "max_length": length + 5},
        "eos": {"eos_token_id": [plain[3], plain[9]]},
        "pad": {"eos_token_id": plain[3], "pad_token_id": 7},
        "min_new_tokens": {"eos_token_id": plain[1], "min_new_tokens": 6},
        "min_length": {"eos_token_id": plain[1], "min_length": length + 6},
        "repetition_penalty": {"repetition_penalty": 0.4},
        "no_repeat_ngram_size": {"repetition_penalty": 0.2, "no_repeat_ngram_size": 2},
        "encoder_repetition_penalty": {"encoder_repetition_penalty": 3.0},
        "bad_words_ids": {"bad_words_ids": [plain[1:3], [plain[5]]]},
        "suppress_tokens": {"suppress_tokens": plain[:3]},
        "begin_suppress_tokens": {"begin_suppress_tokens": plain[:1]},
        "sequence_bias": {"sequence_bias": [[[plain[2]], -30.0]]},
        "forced_eos_token_id": {"forced_eos_token_id": 9, "renormalize_logits": True},
        "logits_processor": {"logits_processor": hf.LogitsProcessorList([FavoursByRow()])},
        "stopping_criteria": {"stopping_criteria": hf.StoppingCriteriaList([StopsByRow(length + 3)])},
        "stop_strings": {"stop_strings": [_printable(plain, tokenizer)], "tokenizer": tokenizer},
        "prefix_allowed_tokens_fn": {
            "prefix_allowed_tokens_fn": lambda row, ids: [280 + row, 200 + len(ids)]
        },
        "generation_config": {"generation_config": hf.GenerationConfig(suppress_tokens=plain[:2])},
    }


def _printable(tokens, tokenizer):
    return next(
        word
        for token in tokens[2:]
        if (word := tokenizer.decode([token]).strip()).isascii() and word.isalpha()
    )


@pytest.mark.parametrize("name", list(arguments([0] * 10, 0, type("T", (), {"decode": lambda ids: "a"}))))
def test_greedy_arguments_match_transformers(engine, batch, plain, name):
    def run(model):
        own = arguments(plain, batch["input_ids"].shape[1], engine.processor.tokenizer)[name]
        return model.generate(**batch, **{"max_new_tokens": 24, **own})

    theirs = run(engine.model)
    assert torch.equal(run(engine), theirs)
    assert theirs[0, batch["input_ids"].shape[1] :].tolist() != plain


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 2.5, "top_k": 0},
        {"temperature": 3.0, "top_k": 5},
        {"temperature": 2.0, "top_k": 0, "top_p": 0.8, "repetition_penalty": 1.3},
        {"temperature": 3.0, "min_p": 0.2},
        {"temperature": 3.0, "typical_p": 0.5},
    ],
    ids=str,
)
def test_sampling_draws_what_transformers_draws(engine, one, options):
    options = {**one, **options, **FULL, "do_sample": True, "max_new_tokens": 12}
    torch.manual_seed(5)
    theirs = engine.model.generate(**options)
    torch.manual_seed(5)
    for ours in (engine.generate(**options), engine.generate(**options, seed=5)):
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(
            (ours.scores, ours.logits), (theirs.scores, theirs.logits), atol=1e-3, rtol=0
        )


def test_the_models_own_config_applies_and_is_left_alone(engine, one, plain, monkeypatch):
    config = hf.GenerationConfig(max_new_tokens=7, suppress_tokens=plain[:1])
    monkeypatch.setattr(engine.model, "generation_config", config)
    before = config.to_dict()
    ids = engine.generate(one["input_ids"], pixel_values=one["pixel_values"])
    assert torch.equal(ids, engine.model.generate(**one)) and not ids.is_inference()
    assert engine.chat(ONE).token_ids == ids[0, -7:].tolist() != plain[:7]
    assert config.to_dict() == before


def test_a_request_samples_the_same_alone_and_in_a_batch(engine):
    options = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 10}
    method = zoo.htdc_for("llava")
    alone = [engine.chat(messages, method, seed=1, **options).token_ids for messages in BATCH]
    assert [reply.token_ids for reply in engine.chat(BATCH, method, seed=1, **options)] == alone
    assert engine.chat(ONE, method, seed=2, **options).token_ids != alone[0]
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([reply.token_ids for reply in engine.chat(BATCH, method, **options)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][2]


def test_sampled_frequencies_follow_the_contrast(engine, one):
    method, draws = cf.TPCD(plausible_k=4), 1500
    wanted = (expected(engine, ONE, method, 1).steps[0].scores / 8).softmax(0)
    options = {"do_sample": True, "temperature": 8.0, "num_return_sequences": draws, "max_new_tokens": 1}
    counts = Counter(engine.generate(**one, method=method, seed=0, **options)[:, -1].tolist())
    assert set(counts) == set(wanted.nonzero().flatten().tolist())
    for token, count in counts.items():
        p = float(wanted[token])
        assert abs(count / draws - p) < 4 * math.sqrt(p * (1 - p) / draws)


@pytest.mark.parametrize(
    "method", [cf.TPCD(), cf.VCD(), zoo.htdc_for("llava", lambda_x=2.0)], ids=lambda m: m.name
)
@pytest.mark.parametrize("sample", [False, True])
def test_processors_and_warpers_follow_the_contrast(engine, device, method, sample):
    reference = {"processors": [hf.RepetitionPenaltyLogitsProcessor(0.7)]}
    options = {"repetition_penalty": 0.7}
    if sample:
        reference["warpers"] = [hf.TemperatureLogitsWarper(2.0), hf.TopPLogitsWarper(0.9)]
        reference["generator"] = torch.Generator(device).manual_seed(4)
        options |= {"do_sample": True, "temperature": 2.0, "top_p": 0.9, "top_k": 0, "seed": 4}
    reply = generated(engine, BATCH, method, 24, **options)[1]  # the row without padding
    trace = expected(engine, BATCH[1], method, 24, **reference)
    assert_agrees(reply, trace)
    assert_agrees(engine.chat(BATCH[1], method, max_new_tokens=24, **options), trace)
    assert changed(reply)


def test_the_first_token_is_contrasted(engine, one, plain):
    method = cf.TPCD(alpha=32.0, beta=0)
    reply = engine.chat(ONE, method, max_new_tokens=1)
    assert reply.token_ids == expected(engine, ONE, method, 1).token_ids and changed(reply)


def test_a_masked_token_stays_masked(engine, one, plain):
    options = {"do_sample": True, "temperature": 1e38, "top_k": 0, "remove_invalid_values": True, "seed": 0}
    assert engine.chat(ONE, cf.VCD(beta=1.0), max_new_tokens=6, **options).token_ids == plain[:6]


def test_when_no_plausible_token_is_left_the_step_is_plain(engine, one, plain):
    options = {**one, "max_new_tokens": 3, "eos_token_id": plain[0], "min_new_tokens": 3}
    assert torch.equal(engine.generate(**options, method=cf.VCD(beta=1.0)), engine.model.generate(**options))


class Recorder(hf.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def test_a_streamer_sees_what_transformers_shows_it(engine, batch, plain):
    ours, theirs = Recorder(), Recorder()
    for model, streamer in ((engine, ours), (engine.model, theirs)):
        model.generate(**batch, max_new_tokens=6, eos_token_id=plain[2], streamer=streamer)
    assert ours.calls == theirs.calls


def test_the_text_iterator_pattern(engine, one):
    texts = []
    for model in (engine, engine.model):
        streamer = hf.TextIteratorStreamer(engine.processor.tokenizer, skip_prompt=True, timeout=60)
        thread = threading.Thread(
            target=model.generate, kwargs={**one, "max_new_tokens": 8, "streamer": streamer}
        )
        thread.start()
        texts.append("".join(streamer))
        thread.join()
    assert texts[0] == texts[1] != ""


def test_finish_reasons(engine, plain):
    assert engine.chat(ONE, max_new_tokens=3).finish_reason == "length"
    reply = engine.chat(ONE, max_new_tokens=3, eos_token_id=plain[2])
    assert (reply.finish_reason, reply.token_ids) == ("stop", plain[:3])


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2, "do_sample": True},
        {"num_beam_groups": 2, "num_beams": 2},
        {"penalty_alpha": 0.6},
        {"guidance_scale": 2.0, "method": "vcd"},
        {"negative_prompt_ids": torch.ones(1, 1, dtype=torch.long)},
        {"prompt_lookup_num_tokens": 3},
        {"output_hidden_states": True},
        {"output_attentions": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"length_penalty": 2.0},
        {"assistant_model": object()},
        {"past_key_values": object()},
        {"inputs_embeds": torch.zeros(1)},
        {"position_ids": torch.zeros(1)},
        {"custom_generate": "x"},
        {"pixel_values_videos": torch.zeros(1)},
        {"max_new_token": 3},
        {"do_sampel": False},
        {"max_new_tokens": 0},
        {"seed": -1},
        {"num_return_sequences": 2},
        {"branch_inputs": {"noised": {"input_ids": torch.ones(1, 1, dtype=torch.long)}}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_take_effect_is_refused_by_name(engine, one, options):
    with pytest.raises(cf.InputError, match=next(iter(options))) as refusal:
        engine.generate(**one, **{"max_new_tokens": 2, **options})
    assert "\n" not in str(refusal.value)


def test_neutral_values_pass(engine, one, plain):
    neutral = {
        "num_beams": 1,
        "use_cache": True,
        "output_attentions": False,
        "synced_gpus": False,
        "streamer": None,
    }
    assert (
        engine.generate(**one, max_new_tokens=2, length_penalty=1.0, **neutral)[0, -2:].tolist() == plain[:2]
    )


def test_a_generation_config_is_held_to_the_same_rule(engine, one):
    with pytest.raises(cf.InputError, match="prompt_lookup_num_tokens"):
        engine.generate(
            **one, generation_config=hf.GenerationConfig(max_new_tokens=2, prompt_lookup_num_tokens=3)
        )


def test_neighbouring_seeds_share_no_sample(engine, one):
    options = {**one, "do_sample": True, "temperature": 3.0, "num_return_sequences": 3, "max_new_tokens": 8}
    assert (
        len({tuple(row) for seed in range(3) for row in engine.generate(**options, seed=seed).tolist()}) == 9
    )


def test_hysteresis_holds_after_the_processors(engine):
    options = {"max_new_tokens": 12, "repetition_penalty": 1.1}
    eager, reluctant = (
        engine.chat(ONE, cf.HTDC(trigger="always", lambda_x=4.0, hysteresis=margin), **options)
        for margin in (0, 1e6)
    )
    assert changed(eager) and reluctant.token_ids == engine.chat(ONE, **options).token_ids
