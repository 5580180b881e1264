"""llama.cpp as a peer in plain decoding on the CPU: the same decoder, precision, threads and context.

It gets no vision tower, so only its decoding is timed, after a prompt of as many text tokens.
"""

import re
import time
from contextlib import ExitStack, closing
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from contrafuse.errors import InputError
from contrafuse.workers.families import fused_decoder

from .sample import Run, Sample
from .workload import Workload

_TRIAL_TOKENS = 12
_TRIALS = 3


def best_run(workload: Workload, resources: ExitStack) -> tuple[Run, str]:
    """A run under whichever of its settings decodes fastest here, and those settings in words."""
    model, prompt_tokens, new_tokens = workload.model, workload.prompt_tokens, workload.settings.new_tokens
    if model.device.type != "cpu":
        raise InputError("the peer 'llama' runs only on the CPU; drop it, or pass --device cpu")
    path = Path(resources.enter_context(TemporaryDirectory()), "decoder.gguf")
    write_gguf(model, path)
    # A float16 cache is llama.cpp's default, and as wide as ours in bfloat16.
    caches = ("F32",) if model.dtype == torch.float32 else ("F16", "BF16")
    trials = {}
    for setup in product((False, True), caches):
        with closing(_Decoder(path, prompt_tokens, max(new_tokens, _TRIAL_TOKENS), *setup)) as decoder:
            trials[setup] = min(median(decoder.decode(_TRIAL_TOKENS).steps) for _ in range(_TRIALS))
    flash, cache = min(trials, key=trials.__getitem__)
    best = resources.enter_context(closing(_Decoder(path, prompt_tokens, new_tokens, flash, cache)))
    chosen = f"flash attention {'on' if flash else 'off'} and {cache} KV, the best of {len(trials)} settings"
    build = " ".join(re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode()))
    return partial(best.decode, new_tokens), f"decoding only; {chosen}; built with {build}"


def write_gguf(model: Any, path: Path) -> None:
    """The decoder's own tensors. RoPE's layout is not converted: that changes the tokens, not the work."""
    if isinstance(reason := fused_decoder(model), str):
        raise InputError(f"the peer 'llama' takes only models of the fused decoder, and {reason}")
    text, head = model.get_decoder(), model.get_output_embeddings().weight
    config, attention = text.config, text.layers[0].self_attn
    architecture = gguf.MODEL_ARCH.QWEN3 if hasattr(attention, "q_norm") else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(head))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_dimension_count(attention.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = dict(text.named_parameters("model")) | {"lm_head.weight": head}
    tensors["model.embed_tokens.weight"] = text.embed_tokens.weight[: len(head)]
    for name, tensor in tensors.items():
        # llama.cpp takes norms and biases in float32 only.
        tensor = tensor.detach() if tensor.ndim > 1 else tensor.detach().float()
        raw = gguf.GGMLQuantizationType.BF16 if tensor.dtype == torch.bfloat16 else None
        array = (tensor.view(torch.int16) if raw else tensor).numpy()
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), array, raw_dtype=raw)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Decoder:
    """A context with its prompt filled in, driven through the C API to keep Python's sampler out."""

    def __init__(self, path: Path, prompt_tokens: int, room: int, flash: bool, cache: str) -> None:
        threads, cache_type = torch.get_num_threads(), int(gguf.GGMLQuantizationType[cache])
        self._llama = llama_cpp.Llama(
            str(path),
            n_ctx=prompt_tokens + room,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash,
            type_k=cache_type,
            type_v=cache_type,
            use_mmap=False,
            verbose=False,
        )
        self._prompt_tokens, self._vocabulary = prompt_tokens, self._llama.n_vocab()
        self._llama.eval([at % self._vocabulary for at in range(prompt_tokens - 1)])

    def decode(self, new_tokens: int) -> Sample:
        context, token = self._llama.ctx, (llama_cpp.llama_token * 1)(0)
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, self._prompt_tokens - 1, -1)
        tokens, times = [], []
        for _ in range(new_tokens):
            if status := llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(token, 1)):
                raise RuntimeError(f"llama_decode failed with status {status}")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (self._vocabulary,))
            token[0] = int(logits.argmax())
            tokens.append(token[0])
            times.append(time.perf_counter())
        return Sample(tokens, [b - a for a, b in pairwise(times)], None, forward_passes=new_tokens)

    def close(self) -> None:
        self._llama.close()
