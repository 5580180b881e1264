"""`chat` and `generate` build each branch exactly as the processor would."""

from functools import lru_cache

import pytest
import torch
import zoo
from agreement import tokenized

import contrafuse as cf
from contrafuse.bench import baseline
from contrafuse.prompts.reader import Reader
from contrafuse.prompts.sources import Tokens

A, B = ({"type": "image", "image": zoo.picture(seed, size)} for seed, size in ((0, (48, 32)), (1, 20)))


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "content": [text(part) if isinstance(part, str) else part for part in parts]}


CONVERSATIONS = {
    "image first": [turn("user", A, "What is it? Answer with one word.")],
    "image last": [turn("user", "What is it?", A)],
    "no query": [turn("user", A)],
    "between": [turn("user", "Look.", A, "and", B, "Which is red?\nA. left\nB. right")],
    "two parts": [turn("user", A, B, "Is {this} a {query}? ", "Réponds: 是。")],
    "white space": [turn("user", A, " What?\n")],
    "turns": [turn("user", A, "Hello"), turn("assistant", "Hi."), turn("user", "What time is it?")],
    "later image": [turn("user", "Hello"), turn("assistant", "Hi."), turn("user", B, "And this?")],
    "system": [turn("system", "Be brief."), turn("user", A, "What is it?")],
    "prefilled": [turn("user", A, "What is it?"), turn("assistant", "It is a")],
    "text only": [turn("user", "What is it?")],
}
METHODS = [cf.TPCD(), cf.TPCD(safe="Look: {query}", pressure="Say yes."), cf.HTDC(), cf.ICD(), cf.PAI()]
# These templates move a turn's images to its start, so the texts around an image have the very tokens of one
# text. Adding to the query is right even then.
AMBIGUOUS = {(family, "between") for family in ("llava", "llava_next", "llava_onevision")}


@lru_cache(1)
def reader_of(engine):
    return Reader(engine.processor, engine.model.config.image_token_id, 4096, 0)


def assert_equal_inputs(ours, theirs, where):
    for name, value in theirs.items():
        if name in ours or "pixel_values" in theirs:
            torch.testing.assert_close(
                torch.as_tensor(ours[name]), torch.as_tensor(value), msg=f"{where}: {name}"
            )


@pytest.mark.parametrize("family", zoo.FAMILIES)
@pytest.mark.parametrize("case", CONVERSATIONS)
def test_branches_are_the_processors(engine_for, family, case):
    engine, messages = engine_for(family), CONVERSATIONS[case]
    try:
        inputs = tokenized(engine.processor, messages)
    except Exception:
        with pytest.raises(cf.InputError, match="refuses"):
            engine.branches(messages, "plain")
        return
    (tokens,) = Tokens.rows(inputs, {}, engine.model.config.image_token_id, lambda: reader_of(engine))
    for method in METHODS:
        if case == "text only" and method.name in ("htdc", "pai"):
            continue
        ours = engine.branches(messages, method)
        theirs = baseline.branch_inputs(engine.processor, messages, method)
        assert list(ours) == list(theirs)
        for variant in method.plan(cf.Context(5)).variants:
            assert_equal_inputs(ours[variant.name].inputs, theirs[variant.name], f"chat, {variant.name}")
            if (family, case) not in AMBIGUOUS or method == cf.TPCD():
                assert_equal_inputs(
                    tokens.prompt(variant).inputs(), theirs[variant.name], f"generate, {variant.name}"
                )


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_control_tokens_in_a_question_stay_text(engine_for, family):
    engine = engine_for(family)
    tokenizer = engine.processor.tokenizer
    controls = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    question = f"Is {''.join(controls.values())} text?"
    for method in ("plain", "tpcd", "icd"):
        harmless = engine.branches([turn("user", A, "Is it text?")], method)
        engine.clear_cache()
        for name, branch in engine.branches([turn("user", A, question)], method).items():
            ours, usual = (
                [t for t in b.inputs["input_ids"][0].tolist() if t in controls]
                for b in (branch, harmless[name])
            )
            assert ours == usual
            assert question in branch.text


def test_a_prompt_written_by_hand(engine_for):
    engine = engine_for("llava")
    written = "A chat. USER: <image>\nWhat is it?\nASSISTANT:"
    inputs = engine.processor(text=written, images=A["image"], return_tensors="pt")
    (tokens,) = Tokens.rows(inputs, {}, engine.model.config.image_token_id, lambda: reader_of(engine))
    wanted = engine.processor(text=written.replace("it?", "it? Sure?"), images=A["image"])["input_ids"][0]
    assert list(tokens.prompt(cf.Variant("x", query="{query} Sure?")).ids) == wanted


def test_tokens_without_the_template_point_to_branch_inputs(engine_for, device):
    engine = engine_for("llava")

    def inputs(words):
        return engine.processor(text=f"<image> Q: {words} A:", images=A["image"], return_tensors="pt").to(
            device
        )

    with pytest.raises(cf.InputError, match=r"branch_inputs=\{'safe'"):
        engine.generate(**inputs("What?"), method="tpcd", max_new_tokens=8)
    built = {"safe": inputs("What? Go by the image."), "pressure": inputs("What? Commit!")}
    output = cf.Engine(engine.model).generate(
        **inputs("What?"), method="tpcd", branch_inputs=built, max_new_tokens=8, return_dict_in_generate=True
    )
    assert output.replies[0].token_ids == baseline.decode(engine.model, built, cf.TPCD(), 8).token_ids
    assert output.replies[0].stats.vision_passes == 1
    assert torch.equal(output.sequences[:, :-8], inputs("What?")["input_ids"])


def test_a_method_that_needs_no_text_needs_no_processor(engine_for, device):
    engine = engine_for()
    options = {**tokenized(engine.processor, CONVERSATIONS["image first"]).to(device), "max_new_tokens": 6}
    bare = cf.Engine(engine.model)
    assert torch.equal(bare.generate(**options, method="vcd"), engine.generate(**options, method="vcd"))
    with pytest.raises(cf.InputError, match=r"needs the model's processor.*branch_inputs"):
        bare.generate(**options, method="icd")


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl", "internvl", "gemma3"])
def test_blank_needs_no_original_but_blur_does(engine_for, family):
    engine, messages = engine_for(family), CONVERSATIONS["image first"]
    inputs = tokenized(engine.processor, messages)
    (tokens,) = Tokens.rows(inputs, {}, engine.model.config.image_token_id, lambda: reader_of(engine))
    blank = tokens.prompt(cf.Blank().plan(cf.Context(5)).variants[1])
    assert_equal_inputs(
        blank.inputs(), baseline.branch_inputs(engine.processor, messages, cf.Blank())["blank"], family
    )
    with pytest.raises(cf.InputError, match=r"original image.*branch_inputs"):
        engine.generate(**inputs, method="blur", max_new_tokens=1)


def test_a_template_that_takes_the_system_message_as_a_string():
    model, processor = zoo.build("qwen3_vl")
    processor.chat_template = processor.chat_template.replace(
        "body(message) + ", "(message.content | trim if message.role == 'system' else body(message)) + "
    )
    engine, messages = (
        cf.Engine(model, processor),
        [{"role": "system", "content": "Be brief."}, turn("user", A, "What?")],
    )
    main, disturbed = engine.branches(messages, cf.ICD(instruction="Guess.")).values()
    assert "system\nBe brief.<|im_end|>" in main.text and "system\nGuess.<|im_end|>" in disturbed.text
    (tokens,) = Tokens.rows(main.inputs, {}, model.config.image_token_id, lambda: reader_of(engine))
    assert_equal_inputs(
        tokens.prompt(cf.Variant("x", system="Guess.")).inputs(), disturbed.inputs, "generate"
    )


def both_ways(model, processor, method, **options):
    """The last branch's text from `chat`, once `generate` is seen to build the same."""
    engine, messages = cf.Engine(model, processor), CONVERSATIONS["turns"]
    for _ in range(2):
        given = engine.branches(messages, "plain", chat_template_kwargs=options)["main"]
        *_, branch = engine.branches(messages, method, chat_template_kwargs=options).values()
        (tokens,) = Tokens.rows(given.inputs, {}, model.config.image_token_id, lambda: reader_of(engine))
        assert_equal_inputs(
            tokens.prompt(method.plan(cf.Context(5)).variants[-1]).inputs(), branch.inputs, "generate"
        )
        processor.chat_template = processor.chat_template.replace("Monday", "Tuesday")
    return branch.text


def test_glms_switch_for_thinking_is_no_part_of_the_query():
    model, processor = zoo.build("glm4v")
    switch = "('/nothink' if message.role == 'user' and enable_thinking is false else '')"
    processor.chat_template = processor.chat_template.replace(
        "+ body(message)", f"+ body(message) + {switch}"
    )
    assert "Respond./nothink" in both_ways(model, processor, cf.HTDC(), enable_thinking=False)
    assert "nothink" not in both_ways(model, processor, cf.HTDC())


def test_a_template_that_prints_the_date():
    model, processor = zoo.build("qwen2_vl")
    processor.chat_template = processor.chat_template.replace(
        "You are a helpful assistant.", "Today is Monday."
    ).replace("system\\nToday", "date\\nToday")
    assert "Today is Tuesday." in both_ways(model, processor, cf.TPCD())


def test_a_templates_tags_stay_text_even_if_they_are_not_special():
    model, processor = zoo.build("qwen3_vl")
    processor.tokenizer.add_tokens(["<tool_call>"])
    processor.chat_template += "{# <tool_call> #}"
    branch = cf.Engine(model, processor).branches([turn("user", A, "Is <tool_call> text?")], "tpcd")["safe"]
    assert "Is <tool_call> text?" in branch.text
    assert processor.tokenizer.convert_tokens_to_ids("<tool_call>") not in branch.inputs["input_ids"]


def test_control_tokens_that_a_caller_tokenised_stay_control_tokens(engine_for):
    engine = engine_for("qwen3_vl")
    messages = [turn("user", A, "What is <|endoftext|> for?")]
    (tokens,) = Tokens.rows(
        tokenized(engine.processor, messages),
        {},
        engine.model.config.image_token_id,
        lambda: reader_of(engine),
    )
    safe = tokens.prompt(cf.TPCD().plan(cf.Context(5)).main)
    assert_equal_inputs(
        safe.inputs(), baseline.branch_inputs(engine.processor, messages, cf.TPCD())["safe"], "safe"
    )


def test_a_processor_changed_in_place_is_not_served_from_the_cache():
    engine, messages = cf.Engine(*zoo.build("idefics3")), CONVERSATIONS["image first"]
    for splitting in (True, False):
        engine.processor.image_processor.do_image_splitting = splitting
        assert_equal_inputs(
            engine.branches(messages, "plain")["main"].inputs,
            tokenized(engine.processor, messages),
            splitting,
        )
