"""Every backend's step against the methods' equations, restated row by row in float64."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
import torch
from step_cases import CASES, ONE, TWO, Inputs, firing, htdc, lens_for, logits, silent

from contrafuse.rules import Confidence, Decision, Hesitation, Lens, Margin, Row, Rules

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # NumPy, on lanes that are masked
SENTINEL = -777.0


def largest(z, k):
    return z.sort(descending=True, stable=True).indices[:k]


def hesitation(z, row, lens):
    trigger = row.trigger
    keywords = largest(z, trigger.keyword_k)
    q = []
    for layer in trigger.layers:
        h = lens.states[layer, row.main].double()
        if lens.norm_weight is not None:
            h = h / (h.square().mean() + lens.norm_eps).sqrt() * lens.norm_weight.double()
        read = h[keywords] if lens.head is None else lens.head[keywords].double() @ h
        if lens.head_scale is not None:
            read = read * lens.head_scale[keywords].double()
        if lens.head_bias is not None:
            read = read + lens.head_bias[keywords].double()
        q.append((read / trigger.keyword_temperature).softmax(0))
    m, *updates = (after - before for before, after in pairwise(q))
    errors = []
    for update in updates:
        m = trigger.momentum * m + (1 - trigger.momentum) * update
        still = min(update.norm(), m.norm()) <= trigger.update_floor
        errors.append(0.0 if still else 1 - float(update @ m / (update.norm() * m.norm())))
    spikes = sum(e > trigger.spike_threshold for e in errors)
    return (sum(errors) + trigger.spike_weight * spikes) / len(errors)


def measure(z, row, lens):
    """The signal, the weight and whether the rule applies."""
    trigger = row.trigger
    if trigger is None:
        return 0.0, 1.0, True
    if isinstance(trigger, Hesitation):
        signal = hesitation(z, row, lens)
        weight = 1 / (1 + math.exp((trigger.trigger_center - signal) / trigger.trigger_temperature))
        return signal, weight, weight > trigger.min_weight
    signal = float(-z[largest(z, 2)].diff() if isinstance(trigger, Margin) else z.softmax(0).max())
    return signal, float(signal < trigger.below), signal < trigger.below


def restate(inputs, row):
    """The row's decision and scores, or None if it is invalid."""
    z = inputs.main[row.main].double()
    contrasts = [(inputs.others[index].double(), a) for index, a in row.contrasts if a]
    if any(x.isnan().any() or x.isposinf().any() for x in [z, *(other for other, _ in contrasts)]):
        return None
    plain = int(largest(z, 1))
    signal, weight, triggered = measure(z, row, inputs.lens)
    if not triggered:
        return Decision(plain, plain, signal, weight, False, False, False), z

    plausible = largest(z, row.plausible_k)
    plausible = plausible[z[plausible] > -math.inf]
    if row.beta:
        plausible = plausible[z[plausible] >= z.max() + math.log(row.beta)]
    s = torch.full_like(z, -math.inf)
    s[plausible] = z[plausible]
    if len(plausible) > 1:
        for other, a in contrasts:
            s[plausible] += weight * a * (z - other)[plausible]
    token = int(largest(s, 1))
    if row.hysteresis is not None and not s[token] > s[plain] + row.hysteresis:
        token = plain
    return Decision(token, plain, signal, weight, True, len(plausible) > 1, False), s


@cache
def expectations(name):
    inputs = CASES[name]()
    return [restate(inputs, row) for row in inputs.rows]


class Bound:
    """A step bound to outputs that lie between sentinels."""

    def __init__(self, backend, place, inputs, dense=True):
        self.inputs = inputs = inputs.to(place)
        self.rules = Rules(inputs.rows, place)
        self.margins = []
        self.record = self._output(len(inputs.rows), len(Decision._fields), place)
        self.scores = self._output(len(inputs.rows), inputs.main.shape[1], place) if dense else None
        self.launch = backend.step(
            inputs.main, inputs.others, self.rules, inputs.lens, self.scores, self.record
        )

    def _output(self, rows, columns, place):
        memory = torch.full((rows * columns + 128,), SENTINEL, device=place)
        self.margins += [memory[:64], memory[-64:]]
        return memory[64:-64].view(rows, columns)

    def run(self):
        self.launch()
        assert all((margin == SENTINEL).all() for margin in self.margins)
        return Decision.read(self.record)

    def check(self, expected):
        for index, (got, restated) in enumerate(zip(self.run(), expected, strict=True)):
            assert got.invalid == (restated is None), f"row {index}"
            if restated is None:
                continue
            decision, scores = restated
            close = {name: pytest.approx(getattr(decision, name), abs=1e-4) for name in ("signal", "weight")}
            assert got == decision._replace(**close), f"row {index}"
            if self.scores is not None:
                # A hesitation's weight carries the lens's rounding into the scores.
                tolerance = 1e-5 if decision.weight in (0, 1) else 5e-4
                torch.testing.assert_close(
                    self.scores[index].cpu().double(), scores, atol=tolerance, rtol=1e-6
                )


@pytest.mark.parametrize("name", CASES)
def test_scores_and_pick(backend, place, name):
    Bound(backend, place, CASES[name]()).check(expectations(name))


@pytest.mark.parametrize(
    "name",
    ["mixed_methods_bf16", "no_contrasts", "hysteresis", "ties_at_the_kth_place", "margin_and_confidence"],
)
def test_pick_alone(backend, place, name):
    Bound(backend, place, CASES[name](), dense=False).check(expectations(name))


def test_one_binding_follows_new_rows_and_logits(backend, place):
    inputs = Inputs(*logits(400), [htdc(0, firing()), Row(1, ONE, trigger=Margin(9.0))], lens_for(400))
    bound = Bound(backend, place, inputs)
    for rows in (
        inputs.rows,
        [Row(1), htdc(0, silent((0, 2, 4)))],
        [Row(0, ((1, 3.0),), beta=0.2), Row(1, TWO, 7, trigger=firing((0, 1, 5), keyword_k=4))],
    ):
        bound.rules.load(rows)
        bound.inputs.main.copy_(inputs.main.roll(77, 1))
        inputs = replace(inputs, main=bound.inputs.main.cpu())
        bound.check([restate(inputs, row) for row in rows])


@pytest.mark.parametrize("row", [Row(2), Row(0, ((2, 1.0),)), Row(0, trigger=firing((0, 1, 6)))])
def test_a_launch_refuses_rows_loaded_out_of_bounds(backend, place, row):
    if backend.name == "torch" and place.type == "cuda":
        pytest.skip("torch's own bounds check would abort the CUDA context")
    bound = Bound(backend, place, Inputs(*logits(40), [htdc(0, firing())], lens_for(40)))
    bound.rules.load([row])
    with pytest.raises((ValueError, IndexError)):
        bound.run()


def test_contrast_worked_by_hand(backend, place):
    main, others = torch.tensor([[2.0, 1.5, 0.0, -1.0]]), torch.tensor([[3.0, 0.5, 0.0, -9.0]])
    rows = [Row(0, ((0, 2.0),)), Row(0, ONE, beta=0.1), Row(0, ONE, plausible_k=1)]  # 2 + ln 0.1 = −0.3
    bound = Bound(backend, place, Inputs(main, others, rows))
    assert [(d.token, d.plain_token, d.contested) for d in bound.run()] == [(3, 0, 1), (1, 0, 1), (0, 0, 0)]
    assert bound.scores.tolist() == [[0, 3.5, 0, 15], [1, 2.5, 0, -math.inf], [2, *[-math.inf] * 3]]


def test_triggers_worked_by_hand(backend, place):
    # The first keyword's q goes 0.5, 0.9, 0.7, 0.8: Δ is 0.4, −0.2, 0.1 and m is 0.4, 0.22, 0.184.
    # So e is 2, then 0, and the hesitation is 1 + 0.5 · 0.5.
    q = torch.tensor([0.5, 0.9, 0.7, 0.8])
    states = torch.stack([q, 1 - q], dim=1).log()[:, None]
    rows = [Row(0, trigger=trigger) for trigger in (Hesitation((0, 1, 2, 3)), Margin(1.0), Confidence(0.9))]
    decisions = Bound(backend, place, Inputs(states[-1], states[-1], rows, Lens(states, None))).run()
    assert [d.signal for d in decisions] == pytest.approx([1.25, math.log(4), 0.8], abs=1e-5)
    assert [d.weight for d in decisions] == pytest.approx([1 / (1 + math.exp(-1.5)), 0, 1], abs=1e-4)
    assert [d.triggered for d in decisions] == [True, False, True]


def test_the_table_holds_every_outcome():
    decisions = [restated[0] for name in CASES for restated in expectations(name) if restated]
    outcomes = {(d.triggered, d.contested, d.token != d.plain_token) for d in decisions}
    assert outcomes == {(False, False, False), (True, False, False), (True, True, False), (True, True, True)}
    assert expectations("lens_saturated")[0][0].signal == 0
    assert expectations("lens_4096_wide")[0][0].signal > 0.1
