"""Chat templates in each family's style, with the quirks that query rewriting has to survive."""


def _template(turn, reply, *, image, text="part.text", opening="", hoist=False):
    """`turn` renders `message`, whose parts `body(message)` renders. `hoist` puts a turn's images first."""
    parts = "message.content | sort(attribute='type')" if hoist else "message.content"
    return (
        "{% macro body(message) %}"
        "{% if message.content is string %}"
        "{% set part = {'text': message.content} %}{{ " + text + " }}"
        "{% else %}{% for part in " + parts + " %}"
        "{{ '" + image + "' if part.type == 'image' else " + text + " }}"
        "{% endfor %}{% endif %}"
        "{% endmacro %}" + opening + "{% for message in messages %}" + turn + "{% endfor %}"
        "{% if add_generation_prompt %}{{ '" + reply + "' }}{% endif %}"
    )


_CHATML_TURN = r"{{ '<|im_start|>' + message.role + '\n' + body(message) + '<|im_end|>\n' }}"
_CHATML_REPLY = r"<|im_start|>assistant\n"
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"

# Images come first, every text part ends in a space, and a system message has no label.
LLAVA = _template(
    "{{ ('' if message.role == 'system' else message.role | upper + ': ') + body(message) }}",
    "ASSISTANT:",
    image=r"<image>\n",
    text="part.text + ' '",
    hoist=True,
)

# The user's turn ends the prompt: there is no generation prompt.
LLAVA_NEXT = _template(
    r"{% if message.role == 'system' %}{{ '<<SYS>>\n' + body(message) + '\n<</SYS>>\n\n' }}"
    "{% elif message.role == 'user' %}{{ '[INST] ' + body(message) + ' [/INST]' }}"
    "{% else %}{{ ' ' + body(message) + eos_token }}{% endif %}",
    "",
    image=r"<image>\n",
    hoist=True,
)

# Images come first, and every text part starts on a new line.
LLAVA_ONEVISION = _template(
    "{{ '<|im_start|>' + message.role + ' ' + body(message) + '<|im_end|>' }}",
    _CHATML_REPLY,
    image="<image>",
    text=r"'\n' + part.text",
    hoist=True,
)

# The space after the colon is left out before an image.
IDEFICS3 = _template(
    "{% set text = body(message) %}"
    "{{ message.role | capitalize + (':' if text.startswith('<image>') else ': ') + text }}"
    r"{{ '<end_of_utterance>\n' }}",
    "Assistant:",
    image="<image>",
    opening="{{ bos_token }}",
)

# There is a default system message.
QWEN2_VL = _template(
    _CHATML_TURN,
    _CHATML_REPLY,
    image=_QWEN_IMAGE,
    opening="{% if messages[0].role != 'system' %}"
    r"{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}",
)

QWEN3_VL = _template(_CHATML_TURN, _CHATML_REPLY, image=_QWEN_IMAGE)

# A whole turn is trimmed, and the generation prompt holds an empty thought that past turns lack.
QWEN3_5 = _template(
    _CHATML_TURN.replace("body(message)", "body(message) | trim"),
    _CHATML_REPLY + r"<think>\n\n</think>\n\n",
    image=_QWEN_IMAGE,
)

# A system message is dropped without a word.
INTERNVL = _template(
    "{% if message.role != 'system' %}" + _CHATML_TURN + "{% endif %}",
    _CHATML_REPLY,
    image=r"<IMG_CONTEXT>\n",
)

# A system message is refused.
MLLAMA = _template(
    "{% if message.role == 'system' %}{{ raise_exception('This model takes no system message.') }}{% endif %}"
    r"{{ '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' + body(message) + '<|eot_id|>' }}",
    r"<|start_header_id|>assistant<|end_header_id|>\n\n",
    image="<|image|>",
    opening="{{ bos_token }}",
)

# Nothing closes a turn but the next one's opening.
GLM4V = _template(
    r"{{ '<|' + message.role + '|>\n' + body(message) }}",
    r"<|assistant|>\n",
    image="<|begin_of_image|><|image|><|end_of_image|>",
    opening="[gMASK]<sop>",
)

# Every text part is trimmed, and a system message is folded into the first user turn.
GEMMA3 = _template(
    "{% if message.role != 'system' %}"
    r"{{ '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\n' }}"
    r"{% if loop.index0 == 1 and messages[0].role == 'system' %}{{ body(messages[0]) + '\n\n' }}{% endif %}"
    r"{{ body(message) + '<end_of_turn>\n' }}{% endif %}",
    r"<start_of_turn>model\n",
    image="<start_of_image>",
    text="part.text | trim",
    opening="{{ bos_token }}",
)

# There is no generation prompt, and control tokens open and close the user's turn.
MISTRAL3 = _template(
    "{% if message.role == 'system' %}{{ '[SYSTEM]' + body(message) + '[/SYSTEM]' }}"
    "{% elif message.role == 'user' %}{{ '[INST]' + body(message) + '[/INST]' }}"
    "{% else %}{{ body(message) + eos_token }}{% endif %}",
    "",
    image="[IMG]",
    opening="{{ bos_token }}",
)

# As a tokenizer's template does, it takes each message as a string.
TEXT_ONLY = (
    r"{% for message in messages %}"
    r"{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '" + _CHATML_REPLY + "' }}{% endif %}"
)


def chatml(image):
    return _template(_CHATML_TURN, _CHATML_REPLY, image=image)
