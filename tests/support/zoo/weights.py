"""Random weights under which a wrong implementation gives wrong tokens.

transformers' own initialisation makes the layers nearly the identity, with unit norms and zero biases and
gates, so most mistakes would not show.
"""

import re
import zlib

import torch

LOGIT_SPREAD = 6.0
ATTENTION_SHARPNESS = 1.3

# No decoder layer writes to channel 0, so it carries the embedding's constant to the head. There it acts
# as the bias that these heads lack, and keeps special tokens from being generated.
CONSTANT = 2.0
SILENCE = -40.0
WRITES_RESIDUAL = re.compile(r"\.(o_proj|out_proj|down_proj|fc2|w2)\b")


@torch.no_grad()
def randomise(model, silent_tokens):
    routing_biases = [item for item in model.named_buffers() if item[0].endswith("e_score_correction_bias")]
    for name, tensor in [*model.named_parameters(), *routing_biases]:
        tensor.copy_(_draw(name, tensor))

    for name, tensor in model.get_decoder().named_parameters():
        if WRITES_RESIDUAL.search(name):
            tensor.select(1 if tensor.ndim == 3 else 0, 0).zero_()  # experts are stacked in front

    embedding = model.get_input_embeddings()
    scale = float(getattr(embedding, "embed_scale", 1.0))
    embedding.weight.copy_(_noise("embedding", embedding.weight) / scale)
    embedding.weight[:, 0] = CONSTANT / scale

    head = model.get_output_embeddings().weight
    head.mul_(LOGIT_SPREAD)
    head[:, 0] = 0
    silent_tokens = [token for token in silent_tokens if token < len(head)]
    head[silent_tokens] = 0
    head[silent_tokens, 0] = SILENCE


def _noise(name, like):
    # Seeded by name, so that the weights do not depend on the order in which a release creates them.
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def _draw(name, tensor):
    noise = _noise(name, tensor)
    if tensor.numel() == 1 or "lambda_" in name:  # Mllama's gates, InternVL's layer scales
        return 0.8 + 0.1 * noise
    if name.endswith(("A_log", "dt_bias")):  # a slow decay, so that recurrent state remembers the prompt
        return -1.5 + 0.3 * noise
    if name.endswith("bias"):
        return 0.1 * noise
    if tensor.ndim == 1:  # a norm's neutral weight is 1 in some families and 0 in others
        return (tensor if "norm" in name or "ln_" in name else 0) + 0.2 * noise
    fan_in = tensor.shape[-1] if "experts" in name else tensor[0].numel()
    gain = ATTENTION_SHARPNESS if re.search(r"\.[qk]_proj", name) else 1.0
    return gain * noise / fan_in**0.5
