"""Work and memory follow the job: tiles and prompts go in pieces, and only rows that are read exist."""

import itertools
import pickle
import weakref

import pytest
import torch
import zoo
from agreement import assert_agrees, assert_nothing_held, expected, tokenized

import contrafuse as cf
from contrafuse.bench import baseline
from contrafuse.workers import fused
from contrafuse.workers.worker import Budget

pytestmark = pytest.mark.filterwarnings("ignore:the model gives the candidates")
MESSAGES = zoo.conversation("What is in the picture?", zoo.picture(0))
MANY = zoo.conversation("Describe this image.", *(zoo.picture(seed, (32, 64)) for seed in (1, 2, 3)))
WORDS = [" ".join(words) for words in itertools.product("abcdefgh", repeat=3)][:200]


def watch(engine, monkeypatch, observe):
    worker = engine._core.scheduler.worker
    run = worker.run
    monkeypatch.setattr(worker, "run", lambda batch, stage: observe(batch) or run(batch, stage))


@pytest.mark.parametrize(
    "family", ["idefics3", "llava", "llava_next", "llava_onevision", "qwen3_vl", "internvl"]
)
def test_an_answer_goes_on_while_another_requests_tiles_arrive(engine_for, monkeypatch, family):
    for budgets in ("CPU_BUDGETS", "GPU_BUDGETS"):
        monkeypatch.setattr(fused, budgets, (Budget(2048, 64), Budget(16, 1)))
    engine, events = engine_for(family), []
    encoder = engine._core.scheduler.worker._tiles._encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda *piece: events.append("tile") or encode(*piece))

    text = zoo.conversation("What time is it?")
    running = cf.Task(text, options={"max_new_tokens": 60, "stopping_criteria": [counting(events)]})
    first = engine.stream([cf.Task(text, options={"max_new_tokens": 1}), running])
    next(first)
    reply = engine.chat(MANY, "vcd", max_new_tokens=4)
    assert_agrees(reply, expected(engine, MANY, cf.VCD(), 4))
    assert events.count("tile") >= 3 and ("tile", "tile") not in itertools.pairwise(events)
    assert_agrees(next(first)[1], expected(engine, text, cf.Plain(), 60))


def counting(events):
    return lambda ids, scores: events.append("token") or ids.new_zeros(1, dtype=torch.bool)


def test_padding_tiles_of_a_row_cut_from_a_batch_are_left_out(engine_for, device):
    engine = engine_for("idefics3")
    row = {
        name: value[:1] for name, value in tokenized(engine.processor, [MESSAGES, MANY]).to(device).items()
    }
    assert not row["pixel_values"][0, -1].any()
    assert (
        engine.generate(**row, max_new_tokens=4)[0, -4:].tolist()
        == engine.chat(MESSAGES, max_new_tokens=4).token_ids
    )


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_preempted_requests_give_the_same_answers(engine_for, runner):
    engine, method = engine_for("llava", runner=runner, cache_bytes=900_000), zoo.htdc_for("llava")
    asked = [zoo.conversation("What?", zoo.picture(seed)) for seed in range(3)]
    tasks = [cf.Task(asked[0], options={"max_new_tokens": 3}), *(cf.Task(m, method) for m in asked)]
    stream = engine.stream(tasks, max_new_tokens=24, repetition_penalty=1.1)
    next(stream)
    engine.clear_cache()
    for at, reply in stream:
        assert (
            reply.token_ids
            == engine.chat(asked[at - 1], method, max_new_tokens=24, repetition_penalty=1.1).token_ids
        )
    assert_nothing_held(engine)


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_a_forward_batch_is_plain_data(engine_for, monkeypatch, runner):
    class Mirror(cf.Method):
        def plan(self, context):
            return cf.Plan(
                (cf.Contrast(cf.Variant("mirrored", pixels=lambda x: x.flip(-1)), lambda step: 1.0),)
            )

    engine, sizes = engine_for("llava", runner=runner), []
    watch(engine, monkeypatch, lambda batch: sizes.append(len(pickle.dumps(batch))))
    engine.chat(MESSAGES, Mirror(), max_new_tokens=3, repetition_penalty=1.1)
    assert len(sizes) == 3 and sizes[2] < 1000


@pytest.mark.parametrize("family", ["llava", "mllama"])
def test_many_candidates_are_read_a_few_rows_at_a_time(engine_for, monkeypatch, family):
    monkeypatch.setattr(fused, "max_rows", lambda vocabulary: 20)
    engine, rows, forms = engine_for(family), [], {words: [words] for words in WORDS}
    watch(engine, monkeypatch, lambda batch: rows.append(sum(span.rows for span in batch.spans)))
    ours = engine.choose(MESSAGES, forms, "tpcd")
    some = WORDS[::23]
    theirs = baseline.choose(engine.model, engine.processor, MESSAGES, some, cf.TPCD(), forms=forms)
    scores = torch.tensor([ours.scores[words] for words in some]).log_softmax(0)
    assert scores.tolist() == pytest.approx(list(theirs.scores.values()), abs=5e-3)
    encoded = [tuple(engine.processor.tokenizer.encode(words, add_special_tokens=False)) for words in WORDS]
    assert sum(rows) == 2 * len({form[:at] for form in encoded for at in range(len(form))})
    assert max(rows) < 30 and ours.stats.vision_passes == 1
    assert_nothing_held(engine)


@pytest.mark.parametrize("runner", ["auto", "transformers"])
def test_a_choice_that_runs_out_of_memory_fails_alone(engine_for, monkeypatch, runner):
    def exhausted(batch):
        if any(span.rows > 1 for span in batch.spans):
            raise torch.OutOfMemoryError

    engine = engine_for("llava", runner=runner, draft_tokens=0)  # Then only the choice asks for several rows.
    watch(engine, monkeypatch, exhausted)
    tasks = [cf.Task(MESSAGES, "vcd"), cf.Task(MESSAGES, candidates=WORDS[:2]), cf.Task(MESSAGES, "icd")]
    results = dict(engine.stream(tasks, max_new_tokens=6))
    assert isinstance(results[1], torch.OutOfMemoryError)
    for at, method in ((0, cf.VCD()), (2, cf.ICD())):
        assert_agrees(results[at], expected(engine, MESSAGES, method, 6))
    assert_nothing_held(engine)


def test_the_transformers_runner_keeps_no_layers_states_for_the_whole_prompt():
    model, processor = zoo.build("llava")
    states, alive, text = [], [], model.get_decoder()
    for layer in text.layers:
        layer.register_forward_hook(lambda module, args, output: states.append(weakref.ref(output)))
    text.norm.register_forward_hook(lambda *_: alive.append(sum(state() is not None for state in states)))
    reply = cf.Engine(model, processor).chat(MESSAGES, cf.HTDC(trigger_center=9), max_new_tokens=1)
    assert reply.steps[0].hesitation and max(alive) == 1 < len(text.layers)


def test_the_lens_is_read_behind_a_forward_that_calls_the_original_layers():
    engine, method = cf.Engine(*zoo.build("llava")), zoo.htdc_for("llava")
    text = engine.model.get_decoder()
    forward = text.forward
    text.forward = lambda **inputs: forward(**inputs)
    assert_agrees(engine.chat(MESSAGES, method, max_new_tokens=6), expected(engine, MESSAGES, method, 6))


def test_choices_wait_for_memory_as_other_requests_do(engine_for, monkeypatch):
    engine, alive = engine_for("mllama"), []
    watch(engine, monkeypatch, lambda batch: alive.append(len(engine._core.scheduler._started)))
    engine.choose([MESSAGES] * 6, {words: [words] for words in WORDS[::16]}, cf.HTDC(trigger_center=0))
    assert max(alive) <= 8 + 4  # one choice's branches, and its three prompts


def test_each_token_of_the_candidates_is_fed_once(engine_for, monkeypatch):
    engine, fed = engine_for("llava"), []
    watch(engine, monkeypatch, lambda batch: fed.extend(len(span.tokens) for span in batch.spans))
    forms = {words: [words] for words in [*WORDS, "a " * 400]}
    prompt = engine.choose(MESSAGES, forms).stats.prefill_tokens
    encoded = [tuple(engine.processor.tokenizer.encode(words, add_special_tokens=False)) for words in forms]
    assert sum(fed) == prompt + len({form[:at] for form in encoded for at in range(1, len(form))})


def test_a_choices_probes_share_the_image_on_the_transformers_runner(engine_for):
    engine = engine_for("llava", runner="transformers")
    stats = engine.choose(MESSAGES, ["a", "b"], cf.HTDC(trigger_center=0, lambda_v=0)).stats
    images = tokenized(engine.processor, MESSAGES)["input_ids"] == engine.model.config.image_token_id
    assert stats.reused_tokens > images.sum()
