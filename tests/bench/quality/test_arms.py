from dataclasses import replace
from pathlib import Path

import pytest

from contrafuse import HTDC, PAI, TPCD, VCD, Combined, DeCo, Devils, DoLa, GatedTPCD, Plain
from contrafuse.bench.quality.arms import Arm, controls, requested, threshold
from contrafuse.bench.quality.options import Settings
from contrafuse.errors import InputError
from contrafuse.methods import Safe


def methods(**options):
    return {arm.label: arm.method for arm in requested(Settings(Path(), **options), "htdc")}


def test_plain_always_comes_first_and_once():
    assert methods() == {"plain": Plain(), "htdc": HTDC()}
    assert list(methods(methods=["VCD, plain", "vcd"])) == ["plain", "vcd"]


def test_sweeps_multiply_and_keep_what_is_set():
    found = methods(sweeps=["htdc.layers=4,[0,1,2]", "htdc.lambda_v=0,1"], fixed=["htdc.hysteresis=0.5"])
    assert len(found) == 5
    assert found["htdc layers=[0,1,2] lambda_v=1"] == HTDC(layers=(0, 1, 2), lambda_v=1, hysteresis=0.5)
    nested = methods(sweeps=["tpcd-gated.tpcd.alpha=1"])
    assert nested["tpcd-gated tpcd.alpha=1"] == GatedTPCD(tpcd=TPCD(alpha=1))
    chosen = methods(
        methods=["combined"], sweeps=["combined.contrast=vcd"], fixed=["combined.contrast.alpha=3"]
    )
    assert chosen["combined contrast=vcd"] == Combined(contrast=VCD(alpha=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweeps": ["layers=4,8"]}, "not of the form method.key=value"),
        ({"sweeps": ["htdc.layers=4,"]}, "layers must be"),
        ({"fixed": ["vcd.alpha=2"]}, "add --method vcd"),
        ({"methods": ["opera"]}, "unknown method"),
    ],
)
def test_faulty_options(options, message):
    with pytest.raises(InputError, match=message):
        methods(**options)


def test_controls_keep_all_but_the_contrast():
    assert [arm.method for arm in controls(Arm("v", VCD(beta=0.3)))] == [VCD(alpha=0, beta=0.3)]
    assert [arm.method for arm in controls(Arm("t", TPCD(safe="s", beta=0)))] == [Safe("s")]
    for masked in (TPCD(safe="s"), TPCD(safe="s", beta=0, plausible_k=5)):
        assert [arm.method for arm in controls(Arm("t", masked))] == [Safe("s"), replace(masked, alpha=0)]
    assert not list(controls(Arm("plain", Plain())))


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (Devils(), {}),
        (PAI(alpha=0, beta=0), {}),
        (PAI(boost=0), {"mask alone": PAI(alpha=0, boost=0)}),
        (
            PAI(),
            {
                "mask alone": PAI(alpha=0, boost=0),
                "edit alone": PAI(alpha=0, beta=0),
                "contrast alone": PAI(boost=0),
            },
        ),
        (Combined(Devils(0.3), VCD()), {"edit alone": Devils(0.3), "contrast alone": VCD()}),
        (DoLa(beta=0.2), {"mask alone": VCD(alpha=0, beta=0.2)}),
        (DeCo(), {"mask alone": DeCo(alpha=0)}),
    ],
)
def test_controls_take_an_edit_and_a_contrast_apart(method, expected):
    assert {arm.label.removeprefix("m / "): arm.method for arm in controls(Arm("m", method))} == expected


def test_a_method_file_is_set_and_swept_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("My v1.2.json").write_text(
        '{"format": 1, "method": {"name": "combined", "contrast": {"name": "vcd"}}}'
    )
    found = methods(sweeps=["My v1.2.json.edit.alpha=1"], fixed=["My v1.2.json.contrast.alpha=3"])
    assert found["My v1.2.json edit.alpha=1"] == Combined(Devils(1), VCD(3))


@pytest.mark.parametrize("count", range(5))
def test_the_matched_margin_has_the_wanted_share_below_it(count):
    margins = [3.0, 0.0, 0.5, 2.0]
    assert sum(margin < threshold(margins, count / 4) for margin in margins) == count
