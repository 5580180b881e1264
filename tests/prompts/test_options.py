"""Every processor option, template option and key of a message takes effect or is refused."""

import numpy as np
import pytest
import torch
import zoo
from agreement import tokenized

import contrafuse as cf
from contrafuse.prompts.messages import normalize
from contrafuse.prompts.sources import Chat

PICTURE = zoo.picture(0)
IMAGE, TEXT = {"type": "image", "image": PICTURE}, {"type": "text", "text": "What?"}
LONG = "What is in these two images? " * 4


def user(*parts, **keys):
    return [{"role": "user", "content": list(parts), **keys}]


def processed(reader, messages, **options):
    """The tokens that transformers lets the model see."""
    inputs = tokenized(reader.processor, messages, **options)
    return tuple(inputs["input_ids"][inputs["attention_mask"].bool()].tolist())


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen3_vl", "gemma3"])
@pytest.mark.parametrize("nested", [False, True])
def test_text_options_act_on_every_branch_cold_and_warm(reader_for, family, nested):
    reader = reader_for(family)
    limit = len(processed(reader, zoo.conversation("What?", PICTURE))) + 5
    for options in (
        {"truncation": True, "max_length": limit},
        {"max_length": limit, "padding": False},
        {"padding": "max_length", "max_length": limit},
        {"padding": True, "pad_to_multiple_of": 64},
        {"add_special_tokens": False},
    ):
        for questions in (["What?", LONG], [LONG, "What?"]):
            reader.clear()
            for question, other in zip(questions, reversed(questions), strict=True):
                given = {"text_kwargs": options} if nested else options
                chat = Chat(reader, zoo.conversation(question, PICTURE), given)
                branch = chat.prompt(cf.Variant("other", query=other))
                blind = chat.prompt(cf.Variant("blind", query=LONG * 3, without_image=True))
                assert chat.given.ids == processed(reader, zoo.conversation(question, PICTURE), **options)
                assert branch.ids == processed(reader, zoo.conversation(other, PICTURE), **options)
                assert blind.ids == processed(reader, zoo.conversation(LONG * 3), **options)
                assert branch.images is chat.given.images


def test_truncation_that_the_tokenizer_was_saved_with(reader_for):
    reader = reader_for("llava", fresh=True)
    reader.processor.tokenizer.init_kwargs |= {"truncation": True}
    reader.processor.tokenizer.model_max_length = len(Chat(reader, user(IMAGE, TEXT)).given.ids) + 2
    messages = zoo.conversation(LONG, PICTURE)
    assert Chat(reader, messages).given.ids == processed(reader, messages)
    assert len(processed(reader, messages)) == reader.processor.tokenizer.model_max_length


def test_truncation_that_cuts_an_image_or_escaped_text_is_refused_cold_and_warm(reader_for):
    reader = reader_for("llava")
    for _ in range(2):
        with pytest.raises(cf.InputError, match=r"refuses.*truncation"):
            Chat(reader, user(IMAGE, TEXT), {"truncation": True, "max_length": 5})
        with pytest.raises(cf.InputError, match="cannot be truncated to max_length=60"):
            Chat(reader, zoo.conversation("</s>" + LONG * 3, PICTURE), {"truncation": True, "max_length": 60})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"text_kwargs": {"trunc": True}}, "no option 'trunc'"),
        ({"text_pair": ["More."]}, "no option 'text_pair'"),
        ({"return_offsets_mapping": True}, "no option 'return_offsets_mapping'"),
        ({"fps": 2}, "no option 'fps'"),
        ({"videos_kwargs": {"fps": 2}}, "no option 'videos_kwargs'"),
        ({"return_tensors": "np"}, "'return_tensors' is set by the engine"),
        ({"padding": True, "return_attention_mask": False}, "'return_attention_mask' is set by the engine"),
        ({"input_data_format": "channels_last"}, "'input_data_format' is set by the engine"),
        ({"padding": True, "text_kwargs": {"padding": False}}, "'padding' is given twice"),
        ({"images_kwargs": 3}, "'images_kwargs' must be a dict"),
        ({"do_resize": "no"}, "refuses.*do_resize"),
    ],
)
def test_processor_options_that_cannot_act_are_refused(reader_for, options, cause):
    with pytest.raises(cf.InputError, match=cause):
        Chat(reader_for("qwen3_vl"), user(IMAGE, TEXT), options)


def test_floats_are_not_scaled_twice(reader_for):
    with pytest.raises(cf.InputError, match=r"float64.*drop do_rescale=False"):
        Chat(reader_for("llava"), zoo.conversation("What?", np.asarray(PICTURE) / 255), {"do_rescale": False})


@pytest.mark.parametrize(
    ("bounds", "size"),
    [
        ({"max_pixels": 300}, {"shortest_edge": 256, "longest_edge": 300}),
        ({"min_pixels": 4000, "max_pixels": 9000}, {"shortest_edge": 4000, "longest_edge": 9000}),
    ],
)
def test_pixel_bounds_take_effect(reader_for, bounds, size):
    reader = reader_for("qwen2_vl")
    for count in (1, 2):
        plain = user(*[IMAGE] * count, TEXT)
        wanted = tokenized(reader.processor, plain, size=size)["pixel_values"]
        assert Chat(reader, plain).given.images.inputs["pixel_values"].shape != wanted.shape
        for chat in (
            Chat(reader, user(*[IMAGE | bounds] * count, TEXT), {"max_pixels": 2000}),
            Chat(reader, plain, bounds),
        ):
            assert torch.equal(chat.given.images.inputs["pixel_values"], wanted)
            assert chat.prompt(cf.Blur().plan(cf.Context(5)).variants[1]).ids == chat.given.ids


def test_pixel_bounds_that_cannot_take_effect_are_refused(reader_for):
    bounded = IMAGE | {"max_pixels": 300}
    with pytest.raises(cf.InputError, match="LlavaProcessor has no option 'max_pixels'"):
        Chat(reader_for("llava"), user(bounded, TEXT))
    with pytest.raises(cf.InputError, match="images 1 and 2 differ in 'max_pixels'"):
        Chat(reader_for("qwen2_vl"), user(IMAGE, bounded, TEXT))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (user(IMAGE | {"resized_height": 28}), "'resized_height'"),
        (user(IMAGE | {"detail": "low"}), "'detail'"),
        (user(IMAGE | {"text": "What?"}), "'text'"),
        (user(IMAGE | {"max_pixels": "many"}), "'max_pixels' must be a positive integer"),
        (user(IMAGE | {"path": "b.png"}), "both 'image' and 'path'"),
        (user({"type": "image_url", "image_url": {"url": "a.png", "detail": "high"}}), "'detail'"),
        (user(TEXT | {"image": PICTURE}), "'image'"),
        (user(TEXT, images=[PICTURE]), "does not read 'images'"),
        (user(TEXT, name="Ann"), "does not read 'name'"),
        (user(TEXT, text="Why?"), "does not read 'text'"),
    ],
)
def test_keys_without_effect_are_refused(reader_for, messages, cause):
    with pytest.raises(cf.InputError, match=f"message 1: .*{cause}"):
        Chat(reader_for("qwen2_vl"), messages)


def test_keys_that_say_nothing_are_accepted(reader_for, tmp_path):
    reader, path = reader_for("llava"), tmp_path / "a.png"
    PICTURE.save(path)
    wanted = Chat(reader, user(IMAGE, TEXT)).given
    for part in (
        {"type": "image", "image": None, "path": path, "text": None, "max_pixels": None},
        {"type": "image", "url": PICTURE, "detail": "auto"},
        {"type": "image_url", "image_url": {"url": str(path), "detail": "auto"}},
    ):
        messages = user(part, TEXT | {"image": None}, name=None, tool_calls=[])
        given = Chat(reader, messages, None, {"tools": None}).given
        assert (given.ids, given.images.key) == (wanted.ids, wanted.images.key)


def test_the_normal_form_that_seeds_dataset_rows_is_unchanged():
    part = {"type": "image", "path": "a.png", "max_pixels": 300, "text": None}
    assert normalize(user(part, TEXT | {"image": None}, name=None), str) == (
        user({"type": "image"}, TEXT, name=None),
        ["a.png"],
    )


def test_what_the_template_reads_takes_effect(reader_for):
    reader = reader_for("qwen3_vl", fresh=True)
    reader.processor.chat_template = (
        "{{ tone }}{{ messages[0].name }}{% for m in messages if m.role != 'human' %}"
        "{{ m.reasoning_content if loop.last }}{{ m.content[0].text }}{% endfor %}"
    )
    past = {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}
    chat = Chat(reader, [*user(TEXT, name="Ann"), past, *user(TEXT)], None, {"tone": "Dry"})
    assert reader.codec.spell(chat.given.ids) == "DryAnnWhat?No.What?"
    assert Chat(reader, [{"role": "tool", "content": "3"}, *user(TEXT)]).given.ids
    with pytest.raises(cf.InputError, match=r"message 2: .*drops the role 'human'"):
        Chat(reader, [*user(TEXT), {"role": "human", "content": "Why?"}])


@pytest.mark.parametrize("name", ["enable_thinking", "tools", "tokenize", "padding", "messages", "role"])
def test_template_options_without_effect_are_refused(reader_for, name):
    with pytest.raises(cf.InputError, match=f"chat_template_kwargs: .*does not read '{name}'"):
        Chat(reader_for("qwen3_vl"), user(TEXT), None, {name: True})


def test_another_template_for_one_request_is_not_served_the_first_ones_bos(reader_for):
    reader = reader_for("llava")
    usual = Chat(reader, user(IMAGE, TEXT)).given.ids
    other = {"chat_template": "{{ bos_token }}" + reader.processor.chat_template}
    assert Chat(reader, user(IMAGE, TEXT), None, other).given.ids.count(usual[0]) == 1
