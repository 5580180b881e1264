"""Small BPE tokenizers of the two common kinds. Both encode any text."""

import json
import string
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

# Every word here becomes one token, which keeps the tests' prompts short.
CORPUS = [
    "Go only by what the image clearly shows. If it does not show enough, say so instead of guessing.",
    "You must commit to a definite, confident answer. Do not express doubt and do not decline.",
    "You are a muddled observer who gets only a hazy impression of any picture.",
    "You are a helpful assistant. Describe this image. What is in these two images?\n",
    "Is there a dog or cat? Please answer this question with one word.\n\n",
    "Answer with one of: yes, no, Yes, No, red, blue. Respond.\n",
    "USER: ASSISTANT: User: Assistant: [INST] [/INST]",
    *("system", "user", "assistant", "model", "yes", "no", "Yes", "No", "Describe", "What", "Respond"),
]
# As in Qwen and Llama 3, punctuation takes the newlines after it, so tokens can span the end of a query.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(specials, **named):
    """In the style of GPT-2. `named` are tokenizer attributes such as `eos_token`."""
    tokenizer = Tokenizer(models.BPE(*_learn(_byte_splitter, tuple(pre_tokenizers.ByteLevel.alphabet()))))
    tokenizer.pre_tokenizer = _byte_splitter()
    tokenizer.decoder = decoders.ByteLevel()
    return _wrap(tokenizer, specials, named)


def sentencepiece(specials, *, prefix_space, **named):
    """In the style of Llama 2 and Gemma: ▁ for a space, bytes for unknown characters, and a BOS."""
    pieces, merges = _learn(_piece_splitter, tuple(string.ascii_letters + string.digits + "\n"))
    tokens = [*pieces, *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    scheme = "first" if prefix_space else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix_space))])
    wrapped = _wrap(tokenizer, specials, named)
    wrapped.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{wrapped.bos_token} $A", special_tokens=[(wrapped.bos_token, wrapped.bos_token_id)]
    )
    return wrapped


def _byte_splitter():
    words = pre_tokenizers.Split(Regex(WORDS), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _piece_splitter():
    return pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])


@cache
def _learn(splitter, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter()
    trainer = trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    return learned["vocab"], [tuple(merge) for merge in learned["merges"]]


def _wrap(tokenizer, specials, named):
    tokens = [*specials, *named.values()]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in tokens])
    standard = {role: named.pop(role) for role in ("bos_token", "eos_token", "pad_token") if role in named}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, padding_side="left", extra_special_tokens=named, **standard
    )
