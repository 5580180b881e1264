"""A question about an image, and the checks that every benchmark's files go through."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image

from contrafuse.datasets.images import digest
from contrafuse.datasets.requests import row_seed
from contrafuse.datasets.rows import Row, read_rows
from contrafuse.errors import InputError
from contrafuse.text_files import read_text

CaseId = tuple[str, str]


@dataclass(frozen=True)
class Case:
    image: str
    """The image's name in the data. Resampling and noise seeds go by this name."""
    question: str
    path: Path
    where: str
    """Its file and line, for error messages."""

    @property
    def id(self) -> CaseId:
        return self.image, self.question


AnyCase = TypeVar("AnyCase", bound=Case)


@dataclass(frozen=True)
class Record:
    """A row of a data file, whose faults name its line."""

    row: Row
    where: str

    def get(self, *names: str) -> Any:
        try:
            return self.row.get(*names)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None

    def text(self, *names: str, default: str | None = None) -> str:
        value = self.get(*names)
        if value is None and default is not None:
            return default
        if type(value) is int:  # a spreadsheet's export drops the quotes around a name such as 4021
            return str(value)
        if not isinstance(value, str):
            raise self._lacks("a text", names, value)
        return value.strip()

    def number(self, name: str) -> float:
        """An id, which an export may write as 7, as 7.0 or as text."""
        value = self.get(name)
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            raise self._lacks("a number", [name], value) from None

    def _lacks(self, what: str, names: Sequence[str], value: object) -> InputError:
        found = f"not {value!r:.200}"
        if value is None:
            present = any(key.strip().lower() in names for key in self.row.fields)
            found = "it is empty" if present else f"it has {', '.join(map(repr, self.row.fields))[:200]}"
        return InputError(f"{self.where}: the row needs {what} for {' or '.join(map(repr, names))}; {found}")


def records(path: Path) -> Iterator[Record]:
    """Reads a JSON lines, JSON array or CSV file. A score needs every row, so a faulty one stops the run."""
    row = None
    for row in read_rows(path):
        if row.fault:
            raise InputError(f"{path}, line {row.line}: {row.fault}")
        yield Record(row, f"{path}, line {row.line}")
    if row is None:
        raise InputError(f"{path} has no rows")


def lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yields the place and the text of each line that is not blank."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def subset(cases: Sequence[AnyCase], limit: int | None, seed: int) -> list[AnyCase]:
    """The cases of `limit` random images. The draw does not depend on their order in the file."""
    kept = set(sorted({case.image for case in cases}, key=lambda image: row_seed(seed, image))[:limit])
    return [case for case in cases if case.image in kept]


def image_digests(cases: Iterable[Case]) -> dict[str, str]:
    """Digests each image, so that a run cannot resume on others. An unreadable one raises `InputError`."""
    digests: dict[str, str] = {}
    for case in cases:
        if case.image not in digests:
            try:
                Image.open(case.path).close()
                digests[case.image] = digest(case.path)
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                cause = getattr(error, "strerror", None) or "not an image that Pillow reads"
                raise InputError(
                    f"{case.where}: cannot read the image {str(case.path)!r} ({cause}); "
                    "correct the row, or --images"
                ) from None
    return digests
