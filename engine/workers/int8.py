"""8-bit weights: a twin of a model, whose linear layers hold int8 rows and a scale for each.

It needs no calibration data. The twin shares every other tensor, and the model is left as it was.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..methods.checkpoint import weight_signs
from ..ops.contract import Linear
from ..ops.torch_decoder import project
from ..qformer import language_model_of
from .model_view import shallow

_BLOCK_VALUES = 1 << 20
"""Rows are rounded this many values at a time, so that the float32 copies stay in cache."""


class Int8Linear(nn.Module):
    """Stands for a linear layer with its rows multiplied by `gains`, and its columns divided by `losses`."""

    scale: Tensor

    def __init__(self, linear: nn.Linear, gains: Tensor | None = None, losses: Tensor | None = None) -> None:
        super().__init__()
        weight, bias = linear.weight.detach(), linear.bias
        self.out_features, self.in_features = weight.shape
        self.original_signs = weight_signs(weight)
        """They say which checkpoint this is."""
        self.weight = nn.Parameter(torch.empty_like(weight, dtype=torch.int8), requires_grad=False)
        self.register_buffer("scale", weight.new_empty(len(weight)))
        for rows in _row_blocks(weight):
            values = weight[rows].float() if losses is None else weight[rows].float() / losses
            values = values if gains is None else values * gains[rows, None]
            # The scale is rounded first, so that the rows are rounded to the one that is kept.
            self.scale[rows] = (values.abs().amax(1) / 127).clamp(min=_least_scale(weight.dtype))
            self.weight.data[rows] = (values / self.scale[rows, None]).round_().clamp_(-127, 127)
        if bias is not None and gains is not None:
            bias = nn.Parameter((bias.detach() * gains).to(bias.dtype), requires_grad=False)
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return project(x, linear_of(self))


def linear_of(module: Any) -> Linear:
    """Returns the tensors of an `nn.Linear` or an `Int8Linear`."""
    bias = None if module.bias is None else module.bias.detach()
    return Linear(module.weight.detach(), bias, module.scale if isinstance(module, Int8Linear) else None)


def int8_twin(model: Any, tower: bool) -> Any:
    """Quantises the decoder and its head, and perhaps the vision tower. Int8 layers stay as they are."""
    text = language_model_of(model).get_decoder()
    parts = [text, model.get_output_embeddings(), *([model.base_model.get_encoder("image")] if tower else [])]
    replaced: dict[nn.Module, nn.Module] = {}
    with torch.inference_mode(False), torch.no_grad():
        for layer in text.layers:
            if type(down := layer.mlp.down_proj) is nn.Linear:
                # A few columns of this matrix are far larger than the rest, and would set each row's scale.
                # The up projection takes their sizes over, which leaves the product as it was.
                sizes = _column_sizes(down.weight)
                up = getattr(layer.mlp, "up_proj", None) or layer.mlp.gate_up_proj
                gains = nn.functional.pad(sizes, (up.out_features - len(sizes), 0), value=1)
                replaced |= {up: Int8Linear(up, gains=gains), down: Int8Linear(down, losses=sizes)}
        for module in (module for part in parts for module in part.modules()):
            if type(module) is nn.Linear and module not in replaced:
                replaced[module] = Int8Linear(module)
    twin: Any = _with_replaced(model, replaced)
    if twin is not model:
        twin.save_pretrained = _refuse_saving
    return twin


def _refuse_saving(*arguments: Any, **options: Any) -> None:
    """transformers would load the folder without its scales, and the model would then talk nonsense."""
    raise InputError("an int8 model cannot be saved; keep the original, and load it with quantize='int8'")


def _column_sizes(weight: Tensor) -> Tensor:
    """Returns the RMS of each column, once each row has an RMS of 1."""
    total = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for rows in _row_blocks(weight):
        squares = weight[rows].float().square()
        total += (squares / squares.mean(1, keepdim=True)).nan_to_num().sum(0)
    # The limits keep the activations between the two projections within float16's range.
    return (total / len(weight)).sqrt().clamp(1 / 16, 4)


def _row_blocks(weight: Tensor) -> list[slice]:
    size = max(1, _BLOCK_VALUES // weight.shape[1])
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def _least_scale(dtype: torch.dtype) -> float:
    """Below float16's normal range, a scale has too few digits to stay near the value that it was given."""
    return 2**-17 if dtype == torch.float16 else torch.finfo(dtype).tiny


def _with_replaced(module: nn.Module, replaced: dict[nn.Module, nn.Module]) -> nn.Module:
    """Copies only the modules above those that are replaced."""
    if module in replaced:
        return replaced[module]
    children = {name: _with_replaced(child, replaced) for name, child in module.named_children()}
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    twin: nn.Module = shallow(module)
    twin._modules.update(children)
    return twin
