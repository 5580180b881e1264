import pytest

from contrafuse.bench.quality.intervals import each, tally
from contrafuse.bench.quality.plot import plot
from contrafuse.bench.quality.tables import Table
from contrafuse.errors import InputError


def rate(outcomes, per_image=1):
    return each("rate", ((str(at // per_image), outcome) for at, outcome in enumerate(outcomes)))


def test_wilsons_interval():
    # With no success in n trials, the upper end is z² / (n + z²).
    assert rate([0] * 10).estimate() == pytest.approx((0, 0, 100 * 3.8415 / 13.8415), abs=0.01)
    assert rate([0, 1] * 50).estimate() == pytest.approx((50, 40.38, 59.62), abs=0.01)


def test_differences_are_paired():
    outcomes = [0, 1] * 50
    assert rate(outcomes).minus(rate(outcomes)) == (0, 0, 0)
    # Ten images gain and none loses: a binomial with n = 100 and p = 0.1, whose quantiles are 5 and 16.
    assert rate([1] * 20 + outcomes[20:]).minus(rate(outcomes)) == pytest.approx((10, 5, 16), abs=1)


def test_images_are_resampled_and_not_questions():
    ours, theirs = [1] * 20 + [0] * 80, [0] * 100
    assert rate(ours, 10).minus(rate(theirs, 10)) == pytest.approx((20, 0, 50))
    assert rate(ours).minus(rate(theirs)).low > 10


def test_too_little_data_gives_no_interval():
    assert rate([]).estimate() is None
    assert rate([1]).minus(rate([0])) == (100, None, None)
    assert tally("ratio", [("a", 1, 2), ("b", 0, 0)]).estimate() == (50, 50, 50)


def test_a_table_prints_and_plots_any_label(tmp_path):
    rows = {
        "plain": {"A": rate([0, 0])},
        r"tpcd safe=$\oops{$|": {"A": rate([1, 1])},
        "none": {"A": rate([])},
    }
    table = Table("$5 ^ _$", rows, ["A"], "plain")
    assert r"| tpcd safe=$\oops{$\| | 100.0 [34.2, 100.0] | +100.0 [+100.0, +100.0] |" in table.markdown()
    plot([table], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(InputError, match="--versus 'vcd' is not a row"):
        Table("", rows, ["A"], "vcd").markdown()
