"""The decoding step's cases, which every backend must pass. Each is a function that builds its inputs."""

from dataclasses import dataclass, replace
from functools import partial
from math import inf, nan

import torch

from contrafuse.rules import Confidence, Hesitation, Lens, Margin, Row

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
ONE = ((0, 1.0),)
TWO = ((0, 0.5), (1, 0.25))


@dataclass
class Inputs:
    main: torch.Tensor
    others: torch.Tensor
    rows: list[Row]
    lens: Lens | None = None

    def to(self, device):
        """Moves the tensors, keeping their strides and what they share."""
        main = _move(self.main, device)
        others = main if self.others is self.main else _move(self.others, device)
        lens = self.lens and Lens(*(_move(value, device) for value in vars(self.lens).values()))
        return Inputs(main, others, self.rows, lens)


def _move(value, device):
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.untyped_storage()
    flat = value.as_strided((storage.nbytes() // value.element_size(),), (1,), 0).to(device)
    return flat.as_strided(value.shape, value.stride(), value.storage_offset())


def normal(*shape, seed, scale=3.0, dtype=FP32):
    return (scale * torch.randn(shape, generator=torch.Generator().manual_seed(seed))).to(dtype)


def logits(vocabulary, dtype=FP32, rows=2):
    return normal(rows, vocabulary, seed=1, dtype=dtype), normal(2, vocabulary, seed=2, dtype=dtype)


def lens_for(vocabulary, hidden=24, layers=6, rows=2, dtype=FP32):
    return Lens(
        normal(layers, rows, hidden, seed=3),
        normal(vocabulary, hidden, seed=4, scale=hidden**-0.5, dtype=dtype),
        norm_weight=1 + normal(hidden, seed=5, scale=0.3, dtype=dtype),
    )


def firing(layers=(1, 2, 3, 4, 5), **options):
    """A hesitation trigger that fires whatever it measures, with a weight that depends on it."""
    return Hesitation(layers, trigger_center=-0.1, trigger_temperature=1.0, **options)


def silent(layers=(1, 2, 3, 4, 5)):
    return Hesitation(layers, trigger_center=2.6)


def htdc(main, trigger):
    return Row(main, TWO, plausible_k=200, hysteresis=0.1, trigger=trigger)


def masks(vocabulary, dtype=FP32):
    rows = [Row(0), Row(1, TWO), Row(0, ONE, beta=0.1), Row(1, ((1, 2.0),), plausible_k=5)]
    return Inputs(*logits(vocabulary, dtype), rows)


def top_k():
    sizes = (1, 2, 33, 200, 699, 700, 701, 10**9)
    return Inputs(*logits(700), [Row(0, ((0, 8.0),), plausible_k=k) for k in sizes])


def large_k():
    return Inputs(*logits(5003, BF16), [Row(0, ONE, plausible_k=k) for k in (257, 3000)])


def beta_with_k():
    limits = [(0.01, 3), (0.3, 200), (1.0, None), (1e-30, None)]
    return Inputs(*logits(900), [Row(0, ((0, 8.0),), k, beta) for beta, k in limits])


def ties_across_blocks():
    main, others = torch.zeros(1, 9000), torch.zeros(2, 9000)
    main[0, [8999, 4096, 4095, 1030]] = 2.0
    others[0, [8999, 4096]] = -1.0
    return Inputs(main, others, [Row(0, ONE), Row(0, ONE, plausible_k=2), Row(0, ONE, beta=1.0)])


def ties_at_the_kth_place():
    main, others = logits(3001)
    return Inputs(main.round(), others.round(), [Row(0, TWO, plausible_k=k) for k in (7, 200)])


def equal_logits():
    main, others = torch.full((2, 2500), -1.5), logits(2500)[1]
    rows = [Row(0, ONE, plausible_k=200), Row(0, ONE, beta=1.0), Row(1, ONE, 3, trigger=firing())]
    return Inputs(main, others, rows, lens_for(2500))


def ascending_logits():
    """The largest logits are adjacent, so block maxima say the least about them."""
    main = torch.arange(4500.0)[None] / 256
    return Inputs(main, logits(4500)[1], [htdc(0, firing())], lens_for(4500))


def int8_head():
    head = normal(700, 24, seed=4, scale=50).clamp(-128, 127).to(torch.int8)
    scale, bias = normal(700, seed=6, scale=0.3, dtype=BF16).exp() / 250, normal(700, seed=7, scale=0.3)
    lens = replace(lens_for(700), head=head, head_scale=scale, head_bias=bias)
    return Inputs(*logits(700), [htdc(0, firing()), htdc(1, silent())], lens)


def signed_zeros():
    main = torch.full((1, 300), -1.0)
    main[0, [3, 250]], main[0, [40, 299]] = -0.0, 0.0
    return Inputs(main, main, [Row(0), Row(0, ONE), Row(0, ONE, plausible_k=2), Row(0, ONE, beta=1.0)])


def minus_infinity(dtype):
    main, others = logits(2100, dtype, rows=3)
    main[0, :1500] = others[:, :1500] = -inf  # in both branches, and over whole blocks
    main[1, :-1] = -inf  # a lone token
    main[2] = -inf
    rows = [Row(0, TWO), Row(0, ONE, plausible_k=1000), Row(0, ONE, trigger=Confidence(0.99))]
    return Inputs(main, others, [*rows, Row(1, ONE), Row(1, ONE, trigger=Margin(1.0)), Row(2, ONE)])


def minus_infinity_in_a_contrast():
    main, others = logits(200)
    main[0, 150] = 20.0
    others[0, [7, 150]] = -inf
    return Inputs(main, others, [Row(0, ONE), Row(0, ONE, hysteresis=0.1), Row(0, ((0, 0.0), (1, 1.0)))])


def invalid_logits():
    main, others = logits(1100, rows=3)[0], logits(1100, rows=3)[0].flip(1)
    main[1, 1099], main[2, 5], others[1, 700], others[2, 0] = nan, inf, -nan, inf
    rows = [htdc(1, firing()), Row(2), Row(0, ((0, 1.0), (1, 1.0)), beta=0.5), Row(0, ((2, 1.0),))]
    return Inputs(main, others, [*rows, Row(0, ((0, 1.0), (1, 0.0)))], lens_for(1100, rows=3))


def extreme_logits():
    main, others = logits(500, FP16)
    main[0, [9, 400]], others[0, 400] = 65504.0, -65504.0  # the difference overflows float16
    main[1] -= 300
    return Inputs(main, others, [Row(0, ONE, beta=0.1), Row(1, ONE, 9, trigger=Confidence(0.999))])


def hysteresis():
    main, others = torch.tensor([[0.0, 1.0, 2.0]]), torch.tensor([[0.0, -0.5, 2.0]])  # 1 leads by 0.5
    rows = [Row(0, ONE, hysteresis=h) for h in (None, 0.25, 0.5)]
    return Inputs(main, others, [*rows, *(Row(0, ONE, 2, hysteresis=h) for h in (0.25, 0.5))])


def margin_and_confidence():
    main, others = logits(2300, rows=3)
    main[0, [5, 6]] = torch.tensor([19.5, 20.0])  # in one block
    main[1, [5, 2200]] = torch.tensor([19.5, 20.0])
    main[2, [5, 2200]] = 20.0
    triggers = [
        (0, Margin(0.5)),
        (1, Margin(0.6)),
        (2, Margin(0.1)),
        (0, Confidence(0.6)),
        (1, Confidence(0.7)),
    ]
    rows = [Row(row, ONE, trigger=trigger) for row, trigger in triggers]
    return Inputs(main, others, [*rows, Row(0, ONE, beta=0.1, trigger=Margin(1.0))])


def no_contrasts():
    """How a loop asks whether its lazy branches are due."""
    rows = [Row(0, beta=0.1), Row(0, beta=0.99), Row(1, plausible_k=1), Row(1, (), 200, trigger=firing())]
    main = logits(800)[0]
    return Inputs(main, main[:0], rows, lens_for(800))


def many_contrasts():
    main = logits(600, rows=6)[0]
    contrasts = tuple((row, row / 4) for row in range(1, 6))
    return Inputs(main, main, [Row(0, contrasts), Row(0, contrasts[:3], beta=0.01), Row(5, ((5, 1.0),))])


def mixed_methods(dtype):
    rows = [htdc(1, firing()), Row(0, ONE, beta=0.1), htdc(0, silent()), Row(1, ONE, trigger=Confidence(0.9))]
    return Inputs(*logits(1040, dtype), rows, lens_for(1040, dtype=dtype))


def hesitation_options():
    triggers = [
        Hesitation((0, 1, 2, 3, 4, 5)),
        firing((5, 0, 3), keyword_k=2),
        firing(keyword_k=1),
        firing(keyword_k=31, keyword_temperature=0.4, momentum=0.95, spike_weight=2.0, spike_threshold=0.9),
        firing(momentum=0.0),
        firing(momentum=1.0, update_floor=0.3),
        firing(min_weight=0.999),
    ]
    return Inputs(*logits(300), [Row(1, TWO, trigger=trigger) for trigger in triggers], lens_for(300))


def lens_variant(vocabulary=300, hidden=24, layers=6, keywords=20, dtype=FP32, **changes):
    lens = replace(lens_for(vocabulary, hidden, layers, dtype=dtype), **changes)
    trigger = firing(tuple(range(layers)), keyword_k=keywords)
    return Inputs(*logits(vocabulary, dtype), [htdc(1, trigger)], lens)


def strided():
    """The last position of [batch, positions, vocabulary], with one tensor for both branches."""
    last = normal(3, 2, 1001, seed=6, dtype=BF16)[:, -1]
    states = normal(3, 6, 2, 24, seed=7, dtype=BF16)[:, :, -1].transpose(0, 1)
    lens = replace(lens_for(1001, dtype=BF16), states=states)
    return Inputs(last, last, [htdc(2, firing()), Row(1, ONE)], lens)


def mixed_dtypes():
    return Inputs(logits(300)[0], logits(300, BF16)[1], [htdc(0, firing())], lens_for(300, dtype=FP16))


def gemma_vocabulary():
    main, others = logits(262_208, BF16)
    main[0, -1] = main[0].max()
    return Inputs(main, others, [htdc(0, firing())], lens_for(262_208, hidden=16, dtype=BF16))


def largest_vocabulary():
    main, others = logits(524_288)
    main[0, -1], others[0, -1] = main[0].max() - 1, -50.0
    return Inputs(main, others, [Row(0, ONE, beta=0.1)])


_PLAIN = (
    *(top_k, large_k, beta_with_k, ties_across_blocks, ties_at_the_kth_place, equal_logits, ascending_logits),
    *(signed_zeros, minus_infinity_in_a_contrast, invalid_logits, extreme_logits, hysteresis),
    *(margin_and_confidence, no_contrasts, many_contrasts, hesitation_options, strided, mixed_dtypes),
    *(gemma_vocabulary, largest_vocabulary),
)
CASES = {
    **{build.__name__: build for build in _PLAIN},
    "int8_head": int8_head,
    **{f"vocabulary_{size}": partial(masks, size) for size in (1, 2, 17, 1025)},
    "masks_fp16": partial(masks, 1023, FP16),
    "minus_infinity_fp16": partial(minus_infinity, FP16),
    "mixed_methods_fp32": partial(mixed_methods, FP32),
    "mixed_methods_fp16": partial(mixed_methods, FP16),
    "mixed_methods_bf16": partial(mixed_methods, BF16),
    "lens_without_norm": partial(lens_variant, norm_weight=None),
    "lens_with_bias": partial(lens_variant, head_bias=normal(300, seed=8, scale=1.0), norm_eps=4.0),
    "lens_of_logits": partial(lens_variant, states=normal(6, 2, 300, seed=9), head=None, norm_weight=None),
    "lens_saturated": partial(lens_variant, head_bias=torch.arange(300.0) * 40),
    "lens_4096_wide": partial(lens_variant, hidden=4096, layers=9, dtype=BF16),
    "lens_odd_width": partial(lens_variant, hidden=577, dtype=FP16),
    "lens_deep_with_many_keywords": partial(lens_variant, layers=19, keywords=70),
    "lens_too_large_for_shared_memory": partial(lens_variant, layers=36, keywords=200),
    "keywords_above_the_vocabulary": partial(lens_variant, vocabulary=11),
}
