"""One run of `tune`: the split, the rounds' folders, the test of the winner, and the method file."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from contrafuse.cli import flags
from contrafuse.cli.console import busy, note
from contrafuse.datasets.requests import row_seed
from contrafuse.datasets.weights import identify
from contrafuse.decoding import GREEDY
from contrafuse.engine import Task
from contrafuse.errors import InputError
from contrafuse.methods.checkpoint import checkpoint_id
from contrafuse.methods.method_file import MethodFile
from contrafuse.methods.registry import describe, untuned

from .. import chair
from ..arms import requested
from ..captions import Caption
from ..cases import image_digests, subset
from ..chair import Scene
from ..equal_recall import Comparison, PlainCuts
from ..intervals import Estimated, each
from ..options import Captioning, Settings
from ..report import publish
from ..saved import ANSWERS, Run
from ..tables import Table
from .search import SLACK, Search, broken_limit
from .space import default_candidates, relative_cost

METHOD_FILE, HELD_OUT = "method.json", "held-out"
_FEWEST_IMAGES = 4


def halves(scenes: Sequence[Scene], digests: Mapping[str, str], seed: int) -> tuple[list[Scene], list[Scene]]:
    """The search half and the reporting half, each in random order. Copies of one file count once."""
    drawn = sorted(scenes, key=lambda scene: row_seed(seed, "half", scene.image))
    drawn = list({digests[scene.image]: scene for scene in drawn}.values())
    return drawn[: len(drawn) // 2], drawn[len(drawn) // 2 :]


class Tuning:
    def __init__(self, data: Captioning, settings: Settings, minutes: float) -> None:
        """Checks every input, and only then loads the model."""
        if not 0 < minutes < math.inf:
            raise InputError(f"--minutes must be a number above 0, not {minutes}")
        if (settings.output / ANSWERS).exists():
            raise InputError(f"{settings.output} holds a benchmark's run; name another output")
        if (file := settings.output / METHOD_FILE).exists() and not (settings.output / "round-1").exists():
            raise InputError(
                f"{file} was not written by this search, which would replace it; name another output"
            )
        self._data, self._settings, self._minutes = data, settings, minutes
        scenes, self._vocabulary = chair.read(data)
        scenes = subset(scenes, settings.limit, settings.seed)
        self._searched, self._held_out = halves(scenes, image_digests(scenes), settings.seed)
        if len(self._searched) + len(self._held_out) < _FEWEST_IMAGES:
            raise InputError(
                f"tune needs at least {_FEWEST_IMAGES} different images, and a few hundred is best"
            )
        plain, *candidates = requested(settings, "plain")
        if (settings.methods or settings.sweeps) and not candidates:
            raise InputError("--method names only plain decoding; add a method, or drop it for the defaults")
        self._engine = settings.load(max_batch=settings.max_batch)
        self._checkpoint = checkpoint_id(self._engine.model)
        self._depth = self._engine.model.config.get_text_config().num_hidden_layers
        self._arms = {
            arm.label: replace(arm, method=untuned(arm.method, lambda: self._checkpoint))
            for arm in (plain, *(candidates or default_candidates(self._depth)))
        }
        self._rounds = 0

    def conduct(self) -> None:
        refused = self._refused()
        costs = {
            label: relative_cost(arm.method, self._depth)
            for label, arm in self._arms.items()
            if label not in ("plain", *refused)
        }
        if not costs:
            raise InputError("the model refuses every candidate, for the reasons above; name other methods")
        sizes = len(self._searched), len(self._held_out)
        self._search = search = Search(costs, *sizes, 60 * self._minutes, self._round)
        note(f"{len(costs)} candidates, {sizes[0]:,} images to search on, and {sizes[1]:,} held out")
        winner = search.run()
        search.fates |= dict.fromkeys(refused, "refused")
        if untried := sum(fate == "no time" for fate in search.fates.values()):
            note(f"{untried} of the costlier candidates were not tried; they need more --minutes")
        facts = self._facts() | {"search_images": len(search.captions["plain"])}
        tables = [self._standings()]
        verdict = "Nothing beats plain decoding: no candidate was ahead of it within the limits."
        confirmed = False
        if winner:
            scenes = self._held_out[: search.images_to_report(winner)]
            held_out, comparison, seconds = self._test(winner, scenes)
            search.spent += seconds
            tables = [*held_out, *tables]
            confirmed, verdict = _verdict(winner, comparison)
            facts |= {"held_out_images": len(scenes), "held_out": _figures(comparison)}
        facts["minutes_spent"] = round(search.spent / 60, 1)
        file = self._settings.output / METHOD_FILE
        if winner and confirmed:
            MethodFile(describe(self._arms[winner].method), facts).write(file)
            verdict += f" Use it with --method {file}"
        else:
            file.unlink(missing_ok=True)
            verdict += " No method file was written."
        shown = {key: value for key, value in facts.items() if key != "held_out"}
        arms = {label: arm.saved for label, arm in self._arms.items()}
        publish(Run(self._settings.output, shown, arms, {}), tables, verdict)

    def _refused(self) -> list[str]:
        """Tries each candidate for two tokens, and names those that this model cannot run."""
        labels, refused = list(self._arms), []
        messages = flags.conversation([self._searched[0].path], self._data.prompt)
        options = self._settings.prompting | GREEDY.options(2)
        with busy("Checking the candidates"):
            tasks = [Task(messages, arm.method) for arm in self._arms.values()]
            outcomes = dict(self._engine.stream(tasks, **options))
        for at, label in enumerate(labels):
            if isinstance(error := outcomes[at], Exception):
                if label == "plain" or not isinstance(error, InputError):
                    raise error
                note(f"dropping {label}: {error}")
                refused.append(label)
        return refused

    def _round(self, labels: Sequence[str], images: slice) -> tuple[dict[str, list[Caption]], float]:
        self._rounds += 1
        name, scenes = f"round-{self._rounds}", self._searched[images]
        self._announce(name, labels, scenes)
        # With these in its settings, a round refuses to resume a search that would decide otherwise.
        facts = {
            "minutes": self._minutes,
            "seed": self._settings.seed,
            "weights": identify(self._engine.model, None)["weights"],
            "labels_sha256": self._labels_digest(),
            "candidates": {label: describe(arm.method) for label, arm in self._arms.items()},
        }
        run = self._answer(name, labels, scenes, facts)
        captions = {
            label: chair.captions_of(scenes, run.answers[label], self._vocabulary) for label in labels
        }
        return captions, _seconds(run, labels)

    def _test(self, winner: str, scenes: Sequence[Scene]) -> tuple[list[Table], Comparison, float]:
        """Captions the reporting half in an ordinary CHAIR folder, to which other methods can be added."""
        labels = ["plain", winner]
        self._announce(HELD_OUT, labels, scenes)
        run = self._answer(HELD_OUT, labels, scenes, {})
        run = replace(run, arms={label: run.arms[label] for label in labels})
        rows = (json.dumps({"image": scene.image, "objects": sorted(scene.objects)}) for scene in scenes)
        (run.folder / "objects.jsonl").write_text("\n".join(rows) + "\n", encoding="utf-8")
        plain, own = (chair.captions_of(scenes, run.answers[label], self._vocabulary) for label in labels)
        tables = chair.tables(run, scenes, self._vocabulary, "plain", {})
        titled = [replace(table, title=f"Held out. {table.title}") for table in tables]
        return titled, PlainCuts(plain).compare(own), _seconds(run, labels)

    def _answer(
        self, name: str, labels: Sequence[str], scenes: Sequence[Scene], facts: dict[str, Any]
    ) -> Run:
        settings = replace(self._settings, output=self._settings.output / name, limit=None)
        experiment = chair.experiment(self._data, settings, scenes)
        facts = {**experiment.facts, **facts}
        experiment = replace(experiment, facts=facts, load=lambda: self._engine, timed=True)
        experiment.stage(ANSWERS, [self._arms[label] for label in labels])
        return Run.read(settings.output, "chair")

    def _announce(self, name: str, labels: Sequence[str], scenes: Sequence[Scene]) -> None:
        search = self._search
        standing = {
            label: search.comparisons[label].chair.value for label in search.comparisons.keys() & labels
        }
        leader = next((label for label in labels if label in standing), None)
        note(
            f"{name}: {len(labels)} methods on {len(scenes):,} images, "
            f"{search.spent / 60:.1f} of {self._minutes:g} minutes spent"
            + (f"; first is {leader} (CHAIR_s {standing[leader]:+z.1f})" if leader else "")
        )

    def _labels_digest(self) -> str:
        truth = [(scene.image, sorted(scene.objects)) for scene in (*self._searched, *self._held_out)]
        text = json.dumps([truth, sorted(self._vocabulary.classes.items())])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _facts(self) -> dict[str, Any]:
        """What the method was tuned on. It holds no local path, since a method file gets passed around."""
        settings, model = self._settings, Path(self._settings.model)
        return {
            "model": model.resolve().name if model.is_dir() else settings.model,
            "checkpoint": self._checkpoint,
            **identify(self._engine.model, settings.revision),
            "processor": flags.keywords(settings.processor),
            **({"template": flags.keywords(settings.template_arg)} if settings.template_arg else {}),
            "data": self._data.truth.name,
            "labels_sha256": self._labels_digest(),
            "prompt": self._data.prompt,
            "max_new_tokens": self._data.max_new_tokens,
            "seed": settings.seed,
            "candidates": len(self._search.comparisons),
        }

    def _standings(self) -> Table:
        search, rows = self._search, {}
        order = {
            label: (-len(search.captions[label]), own.chair.value)
            for label, own in search.comparisons.items()
        }
        for label in sorted(search.fates, key=lambda label: order.get(label, (0, 0))):
            row = {"Images": each("count", [("", len(search.captions.get(label, ())))])}
            if own := search.comparisons.get(label):
                figures = {
                    "Δ CHAIR_s from cut plain": own.chair,
                    "Δ recall": own.recall,
                    "Δ loops": own.loops,
                }
                row |= {name: Estimated("ratio", {}, draws.interval) for name, draws in figures.items()}
            rows[f"{label} ({search.fates[label]})"] = row
        return Table("The search half, whose figures flatter the winner", rows)


def _seconds(run: Run, labels: Sequence[str]) -> float:
    return math.fsum(answer.seconds for label in labels for answer in run.answers[label].values())


def _figures(comparison: Comparison) -> dict[str, Any]:
    """Each figure with the ends of its 95% interval."""
    named = {
        "chair_s_difference": comparison.chair,
        "chair_s_ratio": comparison.ratio,
        "recall_difference": comparison.recall,
        "loops_difference": comparison.loops,
    }
    return {
        name: [round(x, 2) for x in draws.interval or () if x is not None] for name, draws in named.items()
    }


def _verdict(winner: str, comparison: Comparison) -> tuple[bool, str]:
    """A gain counts only if its whole interval is below zero and both limits hold."""
    chair, low, high = comparison.chair.value, *map(comparison.chair.percentile, (2.5, 97.5))
    figures = (
        f"CHAIR_s differs by {chair:+z.1f} [{low:+z.1f}, {high:+z.1f}] from plain decoding cut to the same "
        f"recall, recall by {comparison.recall.value:+z.1f} and loops by {comparison.loops.value:+z.1f}"
    )
    if high < 0 and not broken_limit(comparison):
        return True, f"{winner} beats plain decoding. On the held-out images, {figures}."
    cause = f"beyond the limit of {SLACK:g} points" if broken_limit(comparison) else "which shows no gain"
    return False, (
        f"Nothing was shown to beat plain decoding. The search chose {winner}, "
        f"but on the held-out images {figures}, {cause}."
    )
