"""What real checkpoints' templates and generation configs do, in our own words."""

import json

import pytest
import torch
import zoo
from agreement import generated
from typer.testing import CliRunner

import contrafuse as cf
from contrafuse.bench.quality.saved import Answer
from contrafuse.cli import app
from contrafuse.decoding import Decoding

ASKED = zoo.conversation("Is there a dog?", zoo.picture(0))
TURNS = [{"role": "system", "content": "Be brief."}, *ASKED, {"role": "assistant", "content": "No."}]
TURNS += zoo.conversation("What is it?")
THINKS = "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}"


def with_template(family, old, new):
    model, processor = zoo.build(family)
    assert old in processor.chat_template
    processor.chat_template = processor.chat_template.replace(old, new)
    return cf.Engine(model, processor)


def test_a_template_that_prints_content_whole_gets_text(engine_for):
    whole = "(body(message) if message.role == 'user' else message.content | string)"
    engine, usual = with_template("glm4v", "+ body(message)", f"+ {whole}"), engine_for("glm4v")
    for messages in (TURNS, TURNS[:3]):
        ours, theirs = ({n: b.text for n, b in e.branches(messages, "icd").items()} for e in (engine, usual))
        assert ours == theirs and "'type'" not in str(ours.values())
    inputs = engine.branches(TURNS, "plain")["main"].inputs
    tokens = engine.generate(**inputs, method="tpcd", max_new_tokens=6)[0, -6:]
    assert tokens.tolist() == usual.chat(TURNS, "tpcd", max_new_tokens=6).token_ids


def test_a_template_that_reads_only_a_first_part_loses_no_text():
    engine = with_template(
        "glm4v", "+ body(message)", "+ (body(message) if message.role == 'user' else message.content[0].text)"
    )
    system = {"role": "system", "content": [{"type": "text", "text": word} for word in ("Be ", "brief.")]}
    assert "Be brief." in engine.branches([system, *ASKED], "plain")["main"].text


def test_llavas_turns_may_end_in_the_end_token(engine_for):
    engine, method = engine_for("llava"), cf.TPCD(safe="Be safe. {query}", pressure="Guess.", beta=0)

    def processed(query):
        text = f"USER: <image>\nIs there a dog? ASSISTANT: No.</s>USER: {query} ASSISTANT:"
        return engine.processor(images=zoo.picture(0), text=text, return_tensors="pt")

    options = {**processed("What?"), "method": method, "max_new_tokens": 6}
    built = {"safe": processed("Be safe. What?"), "pressure": processed("Guess.")}
    assert torch.equal(engine.generate(**options), engine.generate(**options, branch_inputs=built))


def saying(engine, text):
    """Options under which the answer is this text."""
    tokens = engine.tokenizer.encode(text, add_special_tokens=False)
    starts = []

    def allowed(row, ids):
        starts[:] = starts or [len(ids)]
        return [tokens[len(ids) - starts[0]]]

    return {"prefix_allowed_tokens_fn": allowed, "max_new_tokens": len(tokens)}


@pytest.fixture(scope="module")
def thinker():
    return with_template("qwen3_vl", r"assistant\n' }}", r"assistant\n' }}" + THINKS)


def test_a_reply_tells_thought_from_answer(thinker, engine_for):
    for engine, said in (
        (thinker, "A dog? é</think>\n\nNo"),
        (engine_for("qwen3_vl"), "<think>A dog? é</think>No"),
    ):
        reply = engine.chat(ASKED, **saying(engine, said))
        assert (reply.thought, reply.text) == ("A dog? é", "No")
        assert ["".join(getattr(s, part) for s in reply.steps).strip() for part in ("thought", "text")] == [
            "A dog? é",
            "No",
        ]
    cut_off = thinker.chat(ASKED, **saying(thinker, "Yes, a dog"))
    assert (cut_off.thought, cut_off.text) == ("Yes, a dog", "")
    direct = thinker.chat(ASKED, chat_template_kwargs={"enable_thinking": False}, **saying(thinker, "No"))
    assert (direct.thought, direct.text) == ("", "No")


def test_a_thought_that_is_cut_off_fires_no_gate(thinker):
    verdict = thinker.chat(ASKED, cf.GatedTPCD(gate="surface"), max_new_tokens=6).gate
    assert not verdict.fired and "cut off in its thought" in verdict.reason
    assert (
        not cf.GatedTPCD(gate="branch")
        .judge("object", {"judged": "Yes", "safe": "", "tpcd": "No"}, ["safe"])
        .fired
    )


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_candidates_are_scored_after_the_thought(thinker):
    closed = thinker.choose(ASKED, ["yes", "no"], chat_template_kwargs={"enable_thinking": False})
    assert thinker.choose(ASKED, ["yes", "no"]).scores == pytest.approx(closed.scores, abs=1e-4)


def test_a_schema_binds_the_answer_and_not_the_thought(thinker):
    closing = thinker.tokenizer.convert_tokens_to_ids("</think>")
    prompt = thinker.branches(ASKED, "plain")["main"].inputs["input_ids"].shape[1]

    def close_at_the_fourth(ids, scores):
        return scores.index_fill(1, torch.tensor(closing), 1e4) if ids.shape[1] == prompt + 3 else scores

    form = {"type": "json_schema", "json_schema": {"schema": {"enum": ["dog", "cat"]}}}
    reply = thinker.chat(
        ASKED, response_format=form, logits_processor=[close_at_the_fourth], max_new_tokens=20
    )
    assert reply.token_ids[:3] == thinker.chat(ASKED, max_new_tokens=3).token_ids
    assert json.loads(reply.text) in ("dog", "cat")


@pytest.mark.parametrize(
    ("stored", "scored"),
    [
        ("Yes, hm.</think>\n\nNo", "No"),
        ("<think>Yes", ""),
        ("<think></think><answer>No</answer>", "No"),
        ("No", "No"),
    ],
)
def test_scorers_drop_the_thought_that_an_earlier_run_stored(stored, scored):
    assert (
        Answer.of({"text": stored, "finish_reason": "stop", "steps": 1, "triggered_steps": 0}).text == scored
    )


def test_chat_stops_at_the_end_of_the_turn_whatever_the_config_names():
    engine = cf.Engine(*zoo.build("qwen3_5"))
    engine.model.generation_config.eos_token_id = engine.tokenizer.pad_token_id
    said = "No<|im_end|>more"
    assert engine.chat(ASKED, **saying(engine, said)).text == "No"
    assert engine.chat(ASKED, eos_token_id=0, **saying(engine, said)).text == "Nomore"


@pytest.mark.parametrize("sampling", [{"temperature": 1e-6}, {"top_k": 1}])
def test_sampling_that_is_in_effect_greedy_keeps_the_hysteresis(engine_for, sampling):
    engine = engine_for("qwen2_5_vl")
    held, free = (cf.HTDC(trigger="always", lambda_v=3.0, hysteresis=margin) for margin in (50.0, 0.0))
    sampled = generated(engine, ASKED, held, 12, do_sample=True, **sampling)[0].token_ids
    assert sampled == engine.chat(ASKED, held, max_new_tokens=12).token_ids
    assert sampled != engine.chat(ASKED, free, max_new_tokens=12).token_ids


def test_commands_decode_as_their_options_say(thinker, tmp_path):
    model, _ = zoo.build("qwen3_vl")
    model.generation_config.update(
        do_sample=True, top_k=1, top_p=0.001, repetition_penalty=5.0, no_repeat_ngram_size=1
    )
    for part in (model, thinker.processor):
        part.save_pretrained(tmp_path)
    zoo.picture(0).save(tmp_path / "photo.png")
    direct = {"max_new_tokens": 24, "chat_template_kwargs": {"enable_thinking": False}, "seed": 0}
    for flags, options in [
        ("", {}),
        ("--temperature 3", {"do_sample": True, "temperature": 3.0}),
        (
            "--temperature 3 --top-k 4 --top-p 0.9",
            {"do_sample": True, "temperature": 3.0, "top_k": 4, "top_p": 0.9},
        ),
        ("--repetition-penalty 9", {"repetition_penalty": 9.0}),
    ]:
        words = f"--method plain --json --max-new-tokens 24 --device cpu {flags}"
        words += " --template-arg enable_thinking=false"
        command = [
            "ask",
            str(tmp_path / "photo.png"),
            "Is there a dog?",
            "--model",
            str(tmp_path),
            *words.split(),
        ]
        printed = json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)
        assert printed["token_ids"] == thinker.chat(ASKED, **direct, **options).token_ids
    assert Decoding().options(8, defaults_version=1) == {"max_new_tokens": 8, "do_sample": False}


def test_sampling_that_is_in_effect_greedy_allows_beams(engine_for):
    engine, options = engine_for(), {"num_beams": 2, "max_new_tokens": 4}
    assert engine.chat(ASKED, do_sample=True, top_k=1, **options).text == engine.chat(ASKED, **options).text


@pytest.mark.parametrize("printed", ["string", "tojson"])
def test_a_tools_turn_renders_as_its_text(printed):
    content = f"(message.content if message.content is string else message.content | {printed})"
    engine = with_template(
        "glm4v", "+ body(message)", f"+ (body(message) if message.role == 'user' else {content})"
    )
    text = engine.branches([*ASKED, {"role": "tool", "content": "42"}, *ASKED], "plain")["main"].text
    assert "42" in text and "type" not in text


@pytest.mark.filterwarnings("ignore:the model gives the candidates")
def test_choose_turns_off_a_thought_that_the_model_would_open_itself():
    switch = "{{ '<think></think>' if enable_thinking is false else '' }}"
    engine = with_template("qwen3_vl", r"assistant\n' }}", r"assistant\n' }}" + switch)
    closed = engine.choose(ASKED, ["yes", "no"], chat_template_kwargs={"enable_thinking": False})
    assert engine.choose(ASKED, ["yes", "no"]).scores == pytest.approx(closed.scores, abs=1e-4)


def test_a_text_only_checkpoint_may_name_an_image_processor(tmp_path):
    for part in zoo.build("gemma3_text"):
        part.save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "processor_class": "Gemma3Processor"}))
    assert cf.Engine.from_pretrained(str(tmp_path)).chat(TURNS[-1:], max_new_tokens=2).token_ids


def test_instructblip_on_an_encoder_and_a_decoder_is_refused():
    model, processor = zoo.build("instructblip")
    model.language_model.config.is_encoder_decoder = True
    with pytest.raises(cf.InputError, match="not a decoder-only model"):
        cf.Engine(model, processor)
