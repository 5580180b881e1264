import math
from dataclasses import replace

import pytest
import torch

from contrafuse.rules import Confidence, Hesitation, Lens, Margin, Row, Rules
from contrafuse.rules.checks import check_reach, check_step

TRIGGER = Hesitation((0, 1, 2))
ROW = Row(1, ((2, 1.0),), trigger=TRIGGER)
MAIN = torch.zeros(2, 10)
LENS = Lens(torch.zeros(3, 2, 4), torch.zeros(10, 4), torch.zeros(10), torch.zeros(4))


def check(row=ROW, **changes):
    rules = Rules([row], "cpu")
    tensors = {"main": MAIN, "others": torch.zeros(3, 10), "lens": LENS, "scores": torch.zeros(1, 10)}
    return rules, check_step(rules=rules, **{**tensors, "record": torch.zeros(1, 7), **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"main": torch.zeros(10)}, "main has shape"),
        ({"main": torch.zeros(2, 524_289)}, "vocabulary of 524289"),
        ({"main": MAIN.double()}, "main is torch.float64"),
        ({"main": torch.zeros(10, 2).T}, "main has strides"),
        ({"others": torch.zeros(3, 11)}, r"others has shape \[3, 11\]; it must be \[any, 10\]"),
        ({"others": torch.zeros(3, 10, device="meta")}, "others is on meta"),
        ({"record": torch.zeros(2, 7)}, "record has shape"),
        ({"scores": torch.zeros(1, 10).half()}, "scores is torch.float16"),
        ({"scores": MAIN[1:]}, "scores overlaps"),
        ({"row": Row(0, trigger=replace(TRIGGER, keyword_k=257))}, "keyword_k is 257"),
        ({"lens": None}, "lens is None"),
        ({"lens": replace(LENS, states=torch.zeros(3, 1, 4))}, "main row 1"),
        ({"lens": replace(LENS, head=torch.zeros(9, 4))}, "lens.head has shape"),
        ({"lens": replace(LENS, head=torch.zeros(10, 8)[:, :4])}, "lens.head has strides"),
        ({"lens": replace(LENS, head_bias=torch.zeros(9))}, "lens.head_bias has shape"),
        ({"lens": replace(LENS, norm_weight=torch.zeros(5))}, "lens.norm_weight has shape"),
        ({"lens": Lens(LENS.states, None)}, "lens.states has shape"),
        ({"lens": replace(LENS, states=torch.zeros(3, 2, 10), head=None)}, "no head"),
    ],
)
def test_bad_tensors_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        check(**changes)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row(2), "main row 2"),
        (Row(-1), "index -1"),
        (Row(0, ((3, 1.0),)), "contrast row 3"),
        (Row(0, trigger=Hesitation((0, 1, 3))), "lens layer 3"),
        (Row(0, ((0, math.nan),)), "weight is nan"),
        (Row(0, ((0, -math.inf),)), "weight is -inf"),
        (Row(0, beta=1.5), "beta is 1.5"),
        (Row(0, plausible_k=0), "plausible_k is 0"),
        (Row(0, hysteresis=-0.1), "hysteresis"),
        (Row(0, trigger=Hesitation((0, 1))), "lens layers is 2"),
        (Row(0, trigger=replace(TRIGGER, keyword_k=0)), "keyword_k"),
        (Row(0, trigger=replace(TRIGGER, keyword_temperature=0)), "keyword_temperature"),
        (Row(0, trigger=replace(TRIGGER, momentum=1.1)), "momentum"),
    ],
    ids=str,
)
def test_bad_rows_are_refused_before_and_after_binding(row, message):
    with pytest.raises(ValueError, match=message):
        check(row)
    rules, reach = check()
    with pytest.raises(ValueError, match=message):
        rules.load([row])
        check_reach(rules, reach)


@pytest.mark.parametrize("rows", [[], [Row(0, trigger=Margin(-1))], [Row(0, trigger=Confidence(math.nan))]])
def test_rules_need_rows_and_thresholds(rows):
    with pytest.raises(ValueError, match=r"at least one row|below"):
        Rules(rows, "cpu")


@pytest.mark.parametrize("rows", [[ROW, ROW], [Row(0, plausible_k=5)], [Row(0, trigger=Margin(1))]])
def test_rows_beyond_the_extent_are_refused(rows):
    with pytest.raises(ValueError, match="make new Rules"):
        check()[0].load(rows)
