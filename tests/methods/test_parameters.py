import json
from dataclasses import dataclass
from typing import Annotated
from unittest.mock import ANY

import numpy as np
import pytest
import torch

import contrafuse as cf
from contrafuse.methods.htdc import answer_format
from contrafuse.methods.registry import METHODS, describe, parse


@dataclass(frozen=True)
class Mirror(cf.Method):
    alpha: Annotated[float, "a note that is no range"] = 1.0

    def plan(self, context):
        return cf.Plan(
            (cf.Contrast(cf.Variant("mirrored", pixels=lambda pixels: pixels.flip(-1)), self.alpha),)
        )


@pytest.mark.parametrize(("step", "signal", "sigma"), [(500, 0.8630, 0.5052), (999, 0.2850, 0.9585)])
def test_vcds_schedule(step, signal, sigma):
    noise = cf.VCD(noise_step=step).plan(cf.Context(3)).variants[1].pixels
    assert (noise.signal, noise.sigma) == pytest.approx((signal, sigma), abs=5e-5)


def test_the_masks_of_tpcd_and_htdc():
    methods = cf.TPCD(), cf.TPCD(1, "a", "b", 5, 0), cf.HTDC(), cf.HTDC(beta=0.2)
    plans = [method.plan(cf.Context(3)) for method in methods]
    assert [(plan.plausible_k, plan.beta) for plan in plans] == [(None, 0.1), (5, 0), (200, 0), (200, 0.2)]


def test_htdcs_layers():
    def watched(layers, depth):
        return cf.HTDC(layers=layers).plan(cf.Context(depth)).trigger.layers

    assert watched(8, 30) == tuple(range(21, 30))
    assert watched(8, 4) == (0, 1, 2, 3)
    assert watched([3, 10, -1], 30) == (3, 10, 29)
    for layers, depth in ((8, 2), ((1, 2), 30), ((1, 2, 30), 30), ((1, 2, 2), 30)):
        with pytest.raises(cf.InputError, match="layers"):
            watched(layers, depth)


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        ("Describe this image.", "Respond."),
        ("Is it red? Please answer with one word.", "Please answer with one word."),
        ("Which?\nA. cat\n(b) dog\nReply with a letter. Be quick.", "A. cat\n(b) dog\nReply with a letter."),
        ("Answer me this: is it red?", "Respond."),
        ("Returning birds fly. Return JSON", "Return JSON"),
    ],
)
def test_the_null_query_keeps_only_the_format(query, kept):
    assert answer_format(query) == kept
    assert answer_format("Is it?", ("yes", "no")) == "Answer with one of: yes, no"


def test_settings_from_text():
    assert parse("TPCD", ["alpha=.5", "plausible-k=7", "safe=42", "pressure={query} a=b"]) == cf.TPCD(
        0.5, "42", "{query} a=b", 7
    )
    assert parse("htdc", ["layers=[1,2,3]", "plausible_k=None", "ride_along=True"]) == cf.HTDC(
        layers=(1, 2, 3), plausible_k=None, ride_along=True
    )
    assert parse("tpcd-gated", ["gate=branch", "tpcd.alpha=1"]) == cf.GatedTPCD("branch", tpcd=cf.TPCD(1))
    assert parse(f"{__name__}:Mirror", ["alpha=3"]) == Mirror(3)


@pytest.mark.parametrize(
    ("name", "setting", "cause"),
    [
        ("vcd", "alpha=-1", "alpha must be a finite number of at least 0, not -1"),
        ("vcd", "alpha=nan", "alpha must be a finite number"),
        ("vcd", "alpha=much", "not 'much'"),
        ("vcd", "beta=1.5", "from 0 to 1"),
        ("vcd", "noise_step=1000", "from 0 to 999"),
        ("vcd", "noise_step=1.5", "an integer"),
        pytest.param("vcd", "noise_seed=1" + "0" * 400, "an integer from 0", id="huge"),
        pytest.param("vcd", "alpha=" + "[" * 10**5, "a finite number", id="nested"),
        ("htdc", "layers=1,2,3", "a list in brackets"),
        ("htdc", "trigger_temperature=0", "at least 1e-30"),
        ("htdc", "trigger=never", "one of 'hesitation'"),
        ("htdc", "alpha=1", "htdc has no parameter 'alpha'; it has lambda_v"),
        ("htdc", "layers", "key=value"),
        ("nowhere:Nothing", "a=1", "cannot load the method"),
        ("json:JSONDecoder", "a=1", "unknown method"),
    ],
)
def test_bad_settings_name_their_cause(name, setting, cause):
    with pytest.raises(cf.InputError, match=cause):
        parse(name, [setting])


def test_numpy_numbers_and_lists_act_as_the_builtin_values():
    swept = cf.HTDC(lambda_v=np.float32(0.5), noise_seed=np.int64(4), layers=list(np.arange(3)))
    typed = cf.HTDC(lambda_v=0.5, noise_seed=4, layers=(0, 1, 2))
    assert len({swept, typed}) == 1
    assert describe(swept) == describe(typed)
    noised = (method.plan(cf.Context(3)).variants[1].pixels(torch.zeros(3)) for method in (swept, typed))
    assert torch.equal(*noised)


def test_htdcs_threshold_is_where_the_weight_reaches_its_minimum():
    thresholds = [cf.HTDC(min_weight=least).threshold for least in (0, 0.5, 1 / (1 + np.exp(-1)), 1)]
    assert thresholds == pytest.approx([-np.inf, 1.1, 1.2, np.inf])


def test_every_method_describes_itself_in_json():
    for name, kind in METHODS.items():
        assert json.loads(json.dumps(describe(kind())))["name"] == name
    assert describe(Mirror()) == {"name": f"{__name__}:Mirror", "alpha": 1.0, "code_sha256": ANY}
