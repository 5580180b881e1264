"""The picture behind `contrafuse ask --trace`."""

import math
import warnings
from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis import LayerLens
from ..errors import InputError
from ..methods.htdc import HTDC
from ..runtime.reply import Reply

_KEYWORDS_DRAWN = 6
_TOKENS_LABELLED = 120


def check_target(path: Path) -> None:
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise InputError(f"--trace: cannot tell the format of {str(path)!r}; end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise InputError(f"--trace: the folder {str(path.parent)!r} does not exist")


def most_hesitant(reply: Reply) -> int:
    return max(range(len(reply.steps)), key=lambda at: reply.steps[at].hesitation or 0.0)


def plot(reply: Reply, method: HTDC, lens: LayerLens, spell: Callable[[int], str], path: Path) -> None:
    """`lens` is that of the most hesitant step."""
    width = max(8.0, 0.14 * min(len(reply.steps), _TOKENS_LABELLED))
    figure = Figure(figsize=(width, 7), layout="constrained")
    along, within = figure.subplots(2)
    _along_the_answer(along, reply, method, spell)
    _across_layers(within, lens, spell)
    at = most_hesitant(reply)
    within.set_title(
        f"The most hesitant step: token {at + 1}, {spell(reply.steps[at].token_id)!r}", parse_math=False
    )
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # glyphs that the font lacks
        figure.savefig(path, dpi=130)


def _along_the_answer(axes: Axes, reply: Reply, method: HTDC, spell: Callable[[int], str]) -> None:
    steps = reply.steps
    heights = [step.hesitation or 0.0 for step in steps]
    triggered = [at for at, step in enumerate(steps) if step.triggered]
    changed = [at for at in triggered if steps[at].token_id != steps[at].plain_token_id]
    axes.plot(heights, color="0.45", marker=".", linewidth=1)
    axes.scatter(
        triggered, [heights[at] for at in triggered], color="tab:orange", zorder=3, label="triggered"
    )
    axes.scatter(changed, [heights[at] for at in changed], 130, "none", edgecolors="tab:red", label="changed")
    for at in changed:
        swap = f"{spell(steps[at].plain_token_id)!r} → {spell(steps[at].token_id)!r}"
        axes.annotate(
            swap, (at, heights[at]), (7, 4), textcoords="offset points", fontsize=7, parse_math=False
        )
    if 0 < method.min_weight < 1:
        axes.axhline(method.threshold, color="tab:orange", linestyle=":", label="threshold")
    labelled = range(0, len(steps), math.ceil(len(steps) / _TOKENS_LABELLED))
    words = [repr(spell(steps[at].token_id))[1:-1] for at in labelled]
    axes.set_xticks(labelled, words, rotation=90, fontsize=7, parse_math=False)
    axes.set(title="Hesitation along the answer", ylabel="hesitation")
    axes.margins(x=0.01, y=0.12)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _across_layers(axes: Axes, lens: LayerLens, spell: Callable[[int], str]) -> None:
    curves = zip(lens.keywords, zip(*lens.probabilities, strict=True), strict=True)
    for token, curve in sorted(curves, key=lambda pair: -max(pair[1]))[:_KEYWORDS_DRAWN]:
        axes.plot(lens.layers, curve, marker="o", label=repr(spell(token)))
    axes.set(xlabel="layer", ylabel="probability among the keywords", xticks=lens.layers)
    for text in axes.legend(loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
        text.set_parse_math(False)
