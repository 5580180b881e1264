import math
import random

import pytest
import torch
import zoo
from agreement import uncached_logits
from transformers import RepetitionPenaltyLogitsProcessor, SuppressTokensLogitsProcessor, TopKLogitsWarper

from contrafuse import (
    HTDC,
    ICD,
    M3ID,
    PAI,
    TPCD,
    VCD,
    Blank,
    Blur,
    Combined,
    DeCo,
    Devils,
    DoLa,
    Negative,
    Plain,
    Pressure,
    Safe,
)
from contrafuse.bench import baseline
from contrafuse.bench.baseline import formulas
from contrafuse.bench.baseline.prompts import answer_format

STEPS = 16
IMAGE = zoo.picture(0)
ONE_IMAGE = zoo.conversation("Describe this image.", IMAGE)
TWO_IMAGES = zoo.conversation("What is in these two images?", zoo.picture(1), zoo.picture(2, (24, 40)))
TEXT_ONLY = zoo.conversation("Is there a dog or cat?")
every_family = pytest.mark.parametrize("family", zoo.FAMILIES)


def processed(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def explained(method, family="idefics3", **options):
    return baseline.generate(*zoo.load(family), ONE_IMAGE, method, STEPS, explain=True, **options)


def prompt_texts(family, messages, method):
    processor = zoo.load(family)[1]
    inputs = baseline.branch_inputs(processor, messages, method)
    return {name: processor.decode(prompt["input_ids"][0]) for name, prompt in inputs.items()}


@every_family
@pytest.mark.parametrize("messages", [ONE_IMAGE, TWO_IMAGES, TEXT_ONLY], ids=["one", "two", "none"])
def test_plain_equals_generate(family, messages):
    model, processor = zoo.load(family)
    expected = model.generate(**processed(processor, messages), max_new_tokens=STEPS)[0, -STEPS:].tolist()
    assert baseline.generate(model, processor, messages, Plain(), STEPS).token_ids == expected
    assert len(set(expected)) > 3
    assert not set(expected) & set(processor.tokenizer.added_tokens_decoder)


@every_family
@pytest.mark.parametrize("name", ["tpcd", "vcd", "icd", "pai", "htdc"])
def test_every_branch_equals_an_uncached_pass(family, name):
    model, processor = zoo.load(family)
    methods = {
        "tpcd": TPCD(beta=0),
        "vcd": VCD(),
        "icd": ICD(),
        "pai": PAI(alpha=1.0, boost=0),
        "htdc": zoo.htdc_for(family),
    }
    inputs = baseline.branch_inputs(processor, TWO_IMAGES, methods[name])
    trace = baseline.decode(model, inputs, methods[name], 2 * STEPS, explain=True)

    for branch, prompt in inputs.items():
        used = [index for index, step in enumerate(trace.steps) if branch in step.logits]
        cached = torch.stack([trace.steps[index].logits[branch] for index in used])
        assert_close(cached, uncached_logits(model, prompt, trace.token_ids)[used])
    triggers = sum(step.triggered for step in trace.steps)
    assert 0 < triggers < 2 * STEPS if name == "htdc" else triggers == 2 * STEPS
    assert trace.forward_passes == 2 * STEPS + triggers * (len(inputs) - 1)
    assert any(step.token_id != step.plain_token_id for step in trace.steps)


@every_family
@pytest.mark.parametrize(
    ("layers", "watched"), [(8, range(6)), (2, [3, 4, 5]), ((0, 2, 3, -2), [0, 2, 3, 4])]
)
def test_hesitation_reads_the_layers_outputs(family, layers, watched, request):
    model, processor = zoo.load(family)
    method, outputs = HTDC(layers=layers, lambda_v=0, lambda_x=0, keyword_temperature=4.0), []
    decoder = model.get_decoder()
    for index in watched:
        hook = decoder.layers[index].register_forward_hook(lambda _, __, output: outputs.append(output))
        request.addfinalizer(hook.remove)
    step = baseline.generate(model, processor, ONE_IMAGE, method, 1, explain=True).steps[0]

    with torch.inference_mode():
        states = torch.stack([(out[0] if isinstance(out, tuple) else out)[0, -1] for out in outputs])
        lens = model.lm_head(decoder.norm(states))[:, step.logits["main"].topk(20).indices]
    assert step.hesitation == pytest.approx(formulas.hesitation(lens, method, None), abs=1e-4)
    assert step.hesitation > 0


def test_a_layer_that_mllama_skips_passes_its_input_on():
    def hesitations(*layers):
        method = HTDC(layers=layers, lambda_v=0, lambda_x=0)
        trace = baseline.generate(*zoo.load("mllama"), TEXT_ONLY, method, STEPS)
        return [step.hesitation for step in trace.steps]

    assert hesitations(1, 2, 4, 5) == hesitations(0, 2, 3, 5) != hesitations(0, 3, 4, 5)


def test_hesitation_of_worked_examples():
    def hesitation(*first_keyword):
        shares = torch.tensor(first_keyword)
        return formulas.hesitation(torch.stack([shares, 1 - shares], dim=1).log(), HTDC(), None)

    assert hesitation(0.2, 0.4, 0.6, 0.8) == pytest.approx(0, abs=1e-6)
    # One of two updates opposes the momentum: mean(2, 0) + 0.5 · mean(1, 0).
    assert hesitation(0.2, 0.6, 0.5, 0.7) == pytest.approx(1.25)
    # The same reversal, below the floor.
    assert hesitation(0.2, 0.6, 0.595, 0.7) == pytest.approx(0, abs=1e-6)


def test_probes_cost_nothing_without_a_trigger():
    model, processor = zoo.load("idefics3")
    inputs = {"main": processed(processor, ONE_IMAGE), "noised": pytest.fail, "null_query": pytest.fail}
    trace = baseline.decode(model, inputs, HTDC(trigger_center=9.0), STEPS)
    assert (trace.token_ids, trace.forward_passes) == (explained(Plain()).token_ids, STEPS)


def test_control_triggers():
    draws = random.Random(3 ^ 9)
    trace = explained(HTDC(trigger="random", random_rate=0.3, random_seed=3), seed=9)
    assert [step.triggered for step in trace.steps] == [draws.random() < 0.3 for _ in range(STEPS)]
    assert len(trace.decode_s) == STEPS - 1
    assert trace.prefill_s + sum(trace.decode_s) == pytest.approx(trace.total_s)
    for step in explained(HTDC(trigger="margin", margin=1.0)).steps:
        best, second = step.logits["main"].topk(2).values
        assert step.triggered == (best - second < 1)


def test_a_random_trigger_draws_from_the_requests_seed():
    model, processor = zoo.load("idefics3")
    method = HTDC(trigger="random", random_rate=0.5, random_seed=3)
    inputs = baseline.branch_inputs(processor, ONE_IMAGE, method)

    def drawn(seed, count):
        draws = random.Random(3 ^ seed)
        return [draws.random() < 0.5 for _ in range(count)]

    def choice(seed):
        return baseline.choose(model, processor, ONE_IMAGE, ["yes", "no"], method, seed=seed).triggered

    assert [choice(seed) for seed in range(6)] == [drawn(seed, 1)[0] for seed in range(6)]
    assert {choice(seed) for seed in range(6)} == {True, False}
    for decode in (baseline.decode, baseline.decode_batched):
        assert [step.triggered for step in decode(model, inputs, method, 8, seed=7).steps] == drawn(7, 8)

    torch.manual_seed(1)
    expected = drawn(int(torch.randint(2**62, ())), STEPS)
    torch.manual_seed(1)
    explained(HTDC(trigger="always"))  # Only a random trigger takes from the global generator.
    assert [step.triggered for step in explained(method).steps] == expected


@pytest.mark.parametrize(
    "method",
    [TPCD(plausible_k=3, beta=0.02), HTDC(trigger="always", plausible_k=3, beta=0.02)],
    ids=lambda method: method.name,
)
def test_a_token_must_pass_both_masks(method):
    narrower = set()
    for step in explained(method).steps:
        main = next(iter(step.logits.values()))
        likely = {*(main.softmax(0) >= 0.02 * main.softmax(0).max()).nonzero()[:, 0].tolist()}
        assert {*step.scores.isfinite().nonzero()[:, 0].tolist()} == likely & {*main.topk(3).indices.tolist()}
        narrower.add("beta" if len(likely) < 3 else "k" if len(likely) > 3 else "neither")
    assert narrower >= {"beta", "k"}


def test_hysteresis_holds_the_plain_token():
    steps = explained(HTDC(trigger="always", hysteresis=1e3)).steps
    assert any(step.scores.argmax() != step.token_id for step in steps)
    assert [step.token_id for step in steps] == explained(Plain()).token_ids


@pytest.mark.parametrize(
    "method",
    [TPCD(), VCD(alpha=1.5), ICD(), PAI(), Blank(), Blur(), Negative("Guess.")],
    ids=lambda m: m.name,
)
def test_scores_follow_the_rule(method):
    contested = set()
    for step in explained(method).steps:
        main, other = step.logits.values()
        plausible = main.softmax(0) >= 0.1 * main.softmax(0).max()
        contested.add(bool(plausible.sum() > 1))
        expected = (1 + method.alpha) * main - method.alpha * other if plausible.sum() > 1 else main
        assert_close(step.scores, expected.masked_fill(~plausible, -math.inf))
    assert contested == {True, False}


def test_m3id_grows_with_the_step_where_the_model_is_unsure():
    steps = explained(M3ID(confidence=0.7, max_step=5)).steps
    assert {step.triggered for step in steps} == {True, False}
    for t, step in enumerate(steps, start=1):
        main = step.logits["main"]
        a = math.exp(0.02 * min(t, 5)) - 1
        unsure = main.softmax(0).max() < 0.7
        assert_close(step.scores, main + a * (main - step.logits["no_image"]) if unsure else main)


@pytest.mark.parametrize(("step", "scales"), [(500, (0.8630, 0.5052)), (999, (0.2850, 0.9585))])
def test_vcd_noise_has_the_authors_scales(step, scales):
    assert formulas.diffusion_scales(step) == pytest.approx(scales, abs=5e-5)
    inputs = baseline.branch_inputs(zoo.load("llava")[1], ONE_IMAGE, VCD(noise_step=step, noise_seed=7))
    clean = inputs["main"]["pixel_values"]
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(7))
    assert_close(inputs["noised"]["pixel_values"], scales[0] * clean + scales[1] * noise)


def test_top_k_ties_go_to_the_lower_id():
    logits = torch.tensor([1.0, 2.0, 1.0, -math.inf, 1.0])
    assert formulas.largest(logits, 3, None).tolist() == [True, True, True, False, False]
    assert formulas.largest(logits, 9, None).all()


def test_a_step_with_every_plausible_token_banned_is_plain():
    banned = explained(Plain()).token_ids[0]
    step = explained(VCD(beta=1.0), processors=[SuppressTokensLogitsProcessor([banned])]).steps[0]
    assert step.token_id == step.plain_token_id == step.logits["main"].topk(2).indices[1]


def test_processors_see_the_callers_prompt():
    seen = []
    trace = explained(TPCD(), processors=[lambda ids, scores: seen.append(ids[0].tolist()) or scores])
    given = processed(zoo.load("idefics3")[1], ONE_IMAGE)["input_ids"][0].tolist()
    assert seen[-1] == given + trace.token_ids[:-1]


def test_sampling_and_stopping_equal_generate():
    model, processor = zoo.load("idefics3")
    prompt = processed(processor, ONE_IMAGE)
    torch.manual_seed(5)
    output = model.generate(**prompt, max_new_tokens=STEPS, do_sample=True, top_k=5, repetition_penalty=1.3)
    expected = output[0, -STEPS:].tolist()
    trace = explained(
        Plain(),
        processors=[RepetitionPenaltyLogitsProcessor(1.3)],
        warpers=[TopKLogitsWarper(5)],
        generator=torch.Generator().manual_seed(5),
        eos_token_ids=[expected[10]],
    )
    assert trace.token_ids == expected[: expected.index(expected[10]) + 1]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Describe this image.", "Respond."),
        ("Is there a dog? Please answer with one word.", "Please answer with one word."),
        ("Answer yes or no. Is it red? Reply briefly!", "Answer yes or no. Reply briefly!"),
        (
            "Which?\nA. A cat. Or two\n(b) dog\nReturn the letter",
            "A. A cat. Or two\n(b) dog\nReturn the letter",
        ),
        ("Answer this: is it red?", "Respond."),
        ("Answers vary. A dog returns. Please look.", "Respond."),
        ("Respond in French.\n\nWhat is it?\nReturn JSON.", "Respond in French.\nReturn JSON."),
        ("", "Respond."),
    ],
)
def test_null_query_keeps_only_the_answer_format(query, expected):
    assert answer_format(query) == expected
    fallback = "Answer with one of: yes, no"
    assert answer_format(query, ["yes", "no"]) == (fallback if expected == "Respond." else expected)


@every_family
def test_any_text_survives_the_template_and_the_tokenizer(family):
    text = "naïve {query} {0} 猫 🙂\tend"
    texts = prompt_texts(family, zoo.conversation(text, IMAGE), TPCD(safe="<{query}>", pressure="Say it."))
    assert list(texts) == ["safe", "pressure"]
    assert texts["safe"] == prompt_texts(family, zoo.conversation(f"<{text}>", IMAGE), Plain())["main"]
    assert texts["safe"].replace(f"<{text}>", "Say it.") == texts["pressure"]


@pytest.mark.parametrize(("family", "query"), [("qwen3_vl", "b c"), ("llava", "b  c"), ("gemma3", "bc")])
def test_the_query_is_the_last_run_of_text_as_rendered(family, query):
    parts = [{"type": "text", "text": text} for text in ("a", "b ", "c")]
    parts.insert(1, {"type": "image", "image": IMAGE})
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "It is"}]
    text = prompt_texts(family, messages, Safe("({query})"))["safe"]
    assert f"({query})" in text
    assert text.rstrip().endswith("It is")


def test_a_negative_prompt_is_a_template_of_the_query():
    texts = prompt_texts("llava", ONE_IMAGE, Negative("Guess. {query}"))
    assert list(texts) == ["main", "negative"]
    assert texts["negative"] == texts["main"].replace("Describe", "Guess. Describe")


def test_a_missing_query_follows_the_image():
    messages = [{"role": "user", "content": [{"type": "image", "image": IMAGE}]}]
    assert (
        "<|vision_end|>()<|im_end|>" in prompt_texts("qwen3_vl", messages, Pressure("({query})"))["pressure"]
    )


@pytest.mark.parametrize(
    ("family", "opening"),
    [
        ("qwen2_vl", "<|im_start|>system\nHazy.<|im_end|>\n<|im_start|>user\n<|vision_start|>"),
        ("gemma3", "<bos><start_of_turn>user\nHazy.\n\n"),
        ("internvl", "<|im_start|>user\nHazy.<img>"),
        ("mllama", "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHazy.<|image|>"),
    ],
)
def test_icd_instruction_stands_before_the_image(family, opening):
    system = [] if family == "mllama" else [{"role": "system", "content": "Be terse."}]
    text = prompt_texts(family, system + ONE_IMAGE, ICD(instruction="Hazy."))["disturbed"]
    assert text.startswith(opening)
    assert "terse" not in text


@pytest.mark.parametrize(
    ("method", "triggered"),
    [
        (VCD(), True),
        (PAI(), True),
        (Blank(), True),
        (Blur(), True),
        (VCD(beta=0), False),
        (HTDC(trigger="always", lambda_x=0), True),
        (HTDC(trigger="always", lambda_x=0, plausible_k=None), False),
    ],
)
def test_without_an_image_only_the_mask_is_left(method, triggered):
    model, processor = zoo.load("llava")
    inputs = baseline.branch_inputs(processor, TEXT_ONLY, method)
    assert list(inputs) == ["main"]
    plain = baseline.decode(model, inputs, Plain(), 4).token_ids
    for decode in (baseline.decode, baseline.decode_batched):
        trace = decode(model, inputs, method, 4, explain=True)
        assert (trace.token_ids, trace.forward_passes) == (plain, 4)
        for step in trace.steps:
            assert (step.triggered, step.weight) == (triggered, float(triggered))
            assert bool(step.scores.isinf().any()) == triggered
    choice = baseline.choose(model, processor, TEXT_ONLY, ["yes", "no"], method)
    assert (choice.triggered, choice.weight) == (False, 0)


def test_without_an_image_the_trigger_and_the_text_branches_stay():
    model, processor = zoo.load("llava")

    def steps(method):
        return baseline.generate(model, processor, TEXT_ONLY, method, STEPS, explain=True).steps

    both, one = steps(HTDC(trigger="always")), steps(HTDC(trigger="always", lambda_v=0))
    assert all(list(step.logits) == ["main", "null_query"] for step in both)
    assert_close([step.scores for step in both], [step.scores for step in one])
    unsure = steps(M3ID(confidence=0.7))
    assert [step.triggered for step in unsure] == [s.logits["main"].softmax(0).max() < 0.7 for s in unsure]
    assert {step.triggered for step in unsure} == {True, False}
    assert baseline.choose(model, processor, TEXT_ONLY, ["yes", "no"], M3ID(confidence=1.0)).triggered


@pytest.mark.parametrize("family", ["qwen3_vl", "mllama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("aggregate", ["logsumexp", "max"])
@pytest.mark.parametrize(
    ("forms", "scored"),
    [
        (None, {"yes": ["yes", " yes", "Yes", " Yes"], "no": ["no", " no", "No", " No"]}),
        ({"dog": [" dog", "zebra"], "12": ["12"]}, {"dog": [" dog", "zebra"], "12": ["12"]}),
    ],
    ids=["single", "sequences"],
)
def test_choose_contrasts_the_candidates_scores(family, aggregate, forms, scored):
    model, processor = zoo.load(family)
    if forms is None:
        encode = processor.tokenizer.tokenize
        scored = {name: [text for text in texts if len(encode(text)) == 1] for name, texts in scored.items()}

    def log_probs(prompt, texts):
        sequences = [processor.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        rows = [
            uncached_logits(model, prompt, ids).log_softmax(-1)[range(len(ids)), ids] for ids in sequences
        ]
        return torch.stack([row.sum() for row in rows])

    prompts = baseline.branch_inputs(processor, ONE_IMAGE, TPCD()).values()
    by_branch = [[log_probs(prompt, texts) for texts in scored.values()] for prompt in prompts]
    reduce = torch.amax if aggregate == "max" else torch.logsumexp
    safe, pressure = (torch.stack([reduce(own, 0) for own in branch]) for branch in by_branch)
    expected = (3 * safe - 2 * pressure).log_softmax(0)

    choice = baseline.choose(model, processor, ONE_IMAGE, list(scored), TPCD(), aggregate, forms)
    assert_close(torch.tensor(list(choice.scores.values())), expected)
    assert choice.answer == list(scored)[expected.argmax()]
    assert choice.coverage == pytest.approx(float(torch.cat(by_branch[0]).exp().sum()), rel=1e-3, abs=0)


@pytest.mark.parametrize("family", ["idefics3", "llava", "qwen3_vl"])
@pytest.mark.parametrize(
    ("name", "static"),
    [
        ("vcd", False),
        ("pai", False),
        ("htdc", False),
        ("combined", False),
        ("dola", False),
        ("deco", True),
        ("plain", True),
        ("icd", True),
        ("tpcd", True),
        ("htdc", True),
    ],
)
def test_the_batched_peer_gives_the_loops_tokens(family, name, static):
    model, processor = zoo.load(family)
    methods = [Plain(), TPCD(), VCD(), ICD(), PAI(), zoo.htdc_for(family), Combined(Devils(), TPCD())]
    method = {m.name: m for m in (*methods, DoLa(layers=(1, -1)), DeCo())}[name]
    inputs = baseline.branch_inputs(processor, ONE_IMAGE, method)
    # The static cache and its mask are tested; compiling the step would take longer than all other tests.
    with torch.compiler.set_stance("force_eager"):
        trace = baseline.decode_batched(model, inputs, method, STEPS, compiled=static)
    assert trace.token_ids == baseline.decode(model, inputs, method, STEPS).token_ids
    assert trace.forward_passes == STEPS
