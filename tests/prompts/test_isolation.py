"""A prompt is independent of what its caller, the processor's owner and other threads do afterwards."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zoo
from agreement import tokenized
from PIL import Image, ImageSequence
from tokenizers import processors

import contrafuse as cf
from contrafuse.prompts.prompt import Images
from contrafuse.prompts.reader import Reader
from contrafuse.prompts.sources import Chat, Tokens

PICTURE = zoo.picture(0)
VARIANTS = [v for method in (cf.HTDC(), cf.Blank(), cf.ICD()) for v in method.plan(cf.Context(5)).variants]


def prompts(source):
    return [source.prompt(variant) for variant in VARIANTS]


def assert_alike(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        assert our.images.key == their.images.key
        torch.testing.assert_close(our.inputs(), their.inputs(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["image", "array", "grey array", "tensor", "file"])
def test_a_source_that_is_overwritten(reader_for, tmp_path, kind):
    original, path = PICTURE.convert("L") if kind == "grey array" else PICTURE.copy(), tmp_path / "a.png"
    original.save(path)
    wanted, array = prompts(Chat(reader_for("llava"), zoo.conversation("What?", path))), np.array(original)
    source = {"image": original, "tensor": torch.from_numpy(array), "file": path}.get(kind, array)
    reader, messages = reader_for("llava"), zoo.conversation("What?", source)
    chat = Chat(reader, messages)
    before = prompts(chat)

    array[:] = 0
    original.paste(0, (0, 0, *original.size))
    original.save(path)
    messages[0]["content"][1]["text"] = "Why?"
    assert chat.query() == "What?"
    assert_alike(before, wanted)
    assert_alike(prompts(chat), wanted)
    black = Chat(reader_for("llava"), zoo.conversation("Why?", original))
    assert_alike([Chat(reader, messages).given], [black.given])


def test_options_and_keys_that_are_overwritten(reader_for):
    reader = reader_for("llava", fresh=True)
    reader.processor.chat_template = "{{ tags }}{{ messages[0].notes }}" + reader.processor.chat_template
    messages, size, tags = zoo.conversation("What?", PICTURE), {"shortest_edge": 40}, ["a"]
    messages[0]["notes"] = ["b"]
    chat = Chat(reader, messages, {"size": size}, {"tags": tags})
    blurred = cf.Blur().plan(cf.Context(5)).variants[1]
    wanted = chat.prompt(blurred)
    size["shortest_edge"], tags[0], messages[0]["notes"][0] = 64, "c", "d"
    assert_alike([chat.prompt(blurred)], [wanted])


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG"])
def test_each_frame_is_read_where_it_stands(reader_for, tmp_path, format):
    reader, frames = reader_for("llava"), [zoo.picture(seed) for seed in range(4)]
    frames[0].save(tmp_path / "pages", format, save_all=True, append_images=frames[1:])
    read = []
    with Image.open(tmp_path / "pages") as pages:
        for number, page in enumerate(ImageSequence.Iterator(pages)):
            read.append(Chat(reader, zoo.conversation("What?", page)).given)
            assert pages.tell() == number
    assert_alike(read, [Chat(reader_for("llava"), zoo.conversation("What?", f)).given for f in frames])


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
@pytest.mark.parametrize("rows", [1, 2])
def test_tensors_that_are_overwritten(reader_for, family, rows):
    reader, batch = reader_for(family), [zoo.conversation("What?", PICTURE)] * rows

    def handed_over():
        inputs, built = tokenized(reader.processor, batch), tokenized(reader.processor, batch)
        built["pixel_values"] += 1
        token = reader.processor.image_token_id
        source = Tokens.rows(inputs, {"disturbed": built}, token, lambda: reader)[-1]
        return prompts(source), [*inputs.values(), *built.values()]

    (ours, tensors), (wanted, _) = handed_over(), handed_over()
    for tensor in tensors:
        tensor.zero_()
    assert_alike(ours, wanted)


def test_a_transform_that_reuses_its_output(reader_for):
    chat = Chat(reader_for("llava"), zoo.conversation("What?", PICTURE))
    buffer = torch.ones_like(chat.given.images.inputs["pixel_values"])
    pixels = chat.prompt(cf.Variant("x", pixels=lambda _: buffer)).images.inputs["pixel_values"]
    buffer.zero_()
    assert pixels.all()


def test_the_key_of_a_list_of_tensors_covers_what_their_repr_leaves_out():
    pixels = torch.zeros(2, 3, 32, 32)
    pixels[1, 1, 16, 16] = 1
    assert Images({"pixel_values": [pixels[0]]}).key != Images({"pixel_values": [pixels[1]]}).key


def new_template(processor):
    processor.chat_template = processor.chat_template.replace(
        "message.role | upper", "message.role | upper | replace('USER', 'HUMAN')"
    )


def no_bos(processor):
    processor.tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="$A")


CHANGES = {
    "template": new_template,
    "added token": lambda processor: processor.tokenizer.add_tokens(["What <b>"]),
    "no BOS": no_bos,
    "mean": lambda processor: setattr(processor.image_processor, "image_mean", (0.1, 0.2, 0.3)),
    "size": lambda processor: setattr(processor.image_processor.size, "shortest_edge", 64),
    "patch size": lambda processor: setattr(processor, "patch_size", processor.patch_size * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_processor_that_is_changed_in_place(reader_for, change):
    messages = zoo.conversation("What <b>?", PICTURE)

    def both_ways(reader):
        inputs, token = tokenized(reader.processor, messages), reader.processor.image_token_id
        (tokens,) = Tokens.rows(inputs, {}, token, lambda: reader)
        return [*prompts(tokens), *prompts(Chat(reader, messages))]

    warm = reader_for("llava", fresh=True)
    before = both_ways(warm)[0]
    CHANGES[change](warm.processor)
    after = both_ways(warm)
    assert (before.ids, before.images.key) != (after[0].ids, after[0].images.key)
    assert_alike(after, both_ways(Reader(warm.processor, before.image_token, 4096, 0)))


def test_a_special_token_that_is_added_later_stays_text(reader_for):
    reader, messages = reader_for("qwen3_vl", fresh=True), zoo.conversation("What is <|new|>?", PICTURE)
    tokenizer = reader.processor.tokenizer
    tokenizer.add_tokens(["<|new|>"])
    token = tokenizer.convert_tokens_to_ids("<|new|>")
    assert token in Chat(reader, messages).given.ids
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    assert token not in Chat(reader, messages).given.ids


def test_threads_with_different_text_options(reader_for):
    readers, messages = [reader_for("llava"), reader_for("llava")], zoo.conversation("What is it? " * 40)
    options = [{}, {"truncation": True, "max_length": 20}, {"padding": True, "pad_to_multiple_of": 512}]

    def prepare(number):
        chat = Chat(readers[number % 2], messages, options[number % 3])
        return chat.given.ids, chat.prompt(cf.Variant("x", query="{query} Sure?")).ids

    wanted, interval = [prepare(number) for number in range(3)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(prepare, range(150))) == wanted * 50
    finally:
        sys.setswitchinterval(interval)
