"""Where tokens could stand for several conversations, a branch is that of `chat`, or is refused."""

import pytest
import zoo
from agreement import tokenized

import contrafuse as cf
from contrafuse.prompts.sources import Chat, Tokens

IMAGE = {"type": "image", "image": zoo.picture(0)}
APPENDED, REPLACED = cf.Variant("appended", query="{query} Sure?"), cf.Variant("replaced", query="Respond.")
SYSTEM, BLIND = cf.Variant("system", system="Guess."), cf.Variant("blind", without_image=True)
VARIANTS = [APPENDED, REPLACED, SYSTEM, BLIND]


def turn(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def refused(reader, messages):
    """The variants that are refused as ambiguous. All the others are seen to equal those of `chat`."""
    chat = Chat(reader, messages)
    (tokens,) = Tokens.rows(tokenized(reader.processor, messages), {}, chat.given.image_token, lambda: reader)
    found = []
    for variant in VARIANTS:
        try:
            assert tokens.prompt(variant).ids == chat.prompt(variant).ids, variant.name
        except cf.InputError as error:
            assert "ambiguous" in str(error) and "use chat" in str(error)
            found.append(variant)
    return found


@pytest.mark.parametrize(
    ("family", "messages"),
    [
        ("llava", [turn("user", IMAGE, "What does ASSISTANT: mean?")]),
        ("llava", [turn("user", IMAGE, "Go on.\nASSISTANT:")]),
        ("llava", [turn("user", IMAGE, "Who is USER: here?")]),
        ("llava", [turn("user", IMAGE, "Is USER: before ASSISTANT: here?")]),
        ("llava", [turn("user", IMAGE, "Look."), turn("user", "What?")]),
        ("llava", [turn("user", IMAGE, "What?"), turn("assistant", "It says ASSISTANT: and")]),
        ("llava", [turn("system", "Obey the USER: always."), turn("user", IMAGE, "What?")]),
        ("llava", [turn("assistant", "Hello."), turn("user", IMAGE, "What?")]),
        ("llava_next", [turn("user", IMAGE, "What is [/INST] for?")]),
        ("llava_next", [turn("user", IMAGE, "Look."), turn("user", "What?")]),
        ("llava_next", [turn("user", IMAGE, "Look."), turn("system", "Be brief.")]),
        ("qwen3_vl", [turn("user", IMAGE, "Look."), turn("system", "Be brief.")]),
        ("glm4v", [turn("user", IMAGE, "Look."), turn("system", "Be brief.")]),
    ],
)
def test_a_delimiter_out_of_turn_is_refused(reader_for, family, messages):
    assert refused(reader_for(family), messages) == VARIANTS


@pytest.mark.parametrize(
    ("family", "messages"),
    [
        ("llava", [turn("user", IMAGE, "Is the SUPERUSER: root, or an assistant: user?")]),
        (
            "llava",
            [
                turn("user", IMAGE, "Hi"),
                turn("assistant", "Hi."),
                turn("user", "Who?"),
                turn("assistant", "A"),
            ],
        ),
        ("llava_next", [turn("user", IMAGE, "What is [INST] for?")]),
        ("idefics3", [turn("user", IMAGE, "Is\nAssistant: after\nUser: here?")]),
        ("idefics3", [turn("user", IMAGE, "Look."), turn("user", "What?")]),
        ("qwen3_vl", [turn("user", IMAGE, "Look."), turn("user", "What?")]),
        ("gemma3", [turn("system", "Be brief.\n\nBe kind."), turn("user", IMAGE, "What?\n\nWhy?")]),
        ("gemma3", [turn("user", "Look.", IMAGE, "What?\n\nWhy?")]),
    ],
)
def test_what_tokens_do_show_is_read_right(reader_for, family, messages):
    assert refused(reader_for(family), messages) == []


@pytest.mark.parametrize(
    ("messages", "ambiguous"),
    [
        ([turn("system", "Be brief."), turn("user", "What?")], [REPLACED, SYSTEM]),
        ([turn("user", "Be brief.\n\nLook.\n\nWhat?", IMAGE)], [REPLACED, SYSTEM]),
        ([turn("system", "Be brief."), turn("user", "Look.", IMAGE, "What?")], [SYSTEM]),
    ],
)
def test_a_folded_system_message_refuses_only_the_branches_that_depend_on_it(reader_for, messages, ambiguous):
    assert refused(reader_for("gemma3"), messages) == ambiguous


def test_generate_refuses_only_methods_that_need_the_text(engine_for, device):
    engine, messages = engine_for("llava"), [turn("user", IMAGE, "What does ASSISTANT: mean?")]
    inputs = tokenized(engine.processor, messages).to(device)
    for method in ("tpcd", "tpcd-gated"):
        with pytest.raises(cf.InputError, match=r"ambiguous, since 'ASSISTANT:'.*use chat"):
            engine.generate(**inputs, method=method, max_new_tokens=2)
    tokens = engine.generate(**inputs, method="vcd", max_new_tokens=2)[0, -2:].tolist()
    assert tokens == engine.chat(messages, "vcd", max_new_tokens=2).token_ids
