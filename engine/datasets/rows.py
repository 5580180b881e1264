"""Streams the rows of a JSON lines, JSON array or CSV file. The content decides which, not the extension."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from ..errors import InputError
from ..text_files import KeyCheckingDecoder

MAX_ROW_BYTES = 32 * 2**20
"""The largest row, which is large enough for a photograph as a data URL."""

_CHUNK = 2**16
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")
_SPACE = re.compile(r"\s*")
_DELIMITERS = ",;\t|"
_COLUMNS = ("prompt", "text", "question", "query", "image", "images", "messages", "id", "question_id")
_TITLE_LINES = 10
_OTHER_ENCODING = "save it in UTF-8, or name its encoding, as in --encoding cp1252"
_HOW_TO_QUOTE = 'put a cell that has a " in double quotes and write that " twice'


@dataclass(frozen=True)
class Row:
    line: int | None
    """The line on which the row starts, counted from 1, if it is in a text file."""
    fields: Mapping[str, Any]
    """The names and values as the file has them. A CSV cell is always text."""
    fault: str | None = None
    """Why this row could not be read. The rows after it are unaffected."""
    image: Path | None = None
    """The file that the row stands for, in a folder of images."""

    def has(self, column: str) -> bool:
        return any(name.strip().lower() == column.strip().lower() for name in self.fields)

    def named(self, column: str) -> Any:
        """As `get`, but a column of exactly this name goes before one that differs in case."""
        if column not in self.fields:
            return self.get(column.strip().lower())
        return None if _trimmed(self.fields[column]) == "" else self.fields[column]

    def get(self, *names: str) -> Any:
        """The value of the field that goes by these lower-case names, or None if it is missing or blank.

        The file may capitalise or pad a name. Two such fields with different values raise `InputError`.
        """
        given = [
            (name, value)
            for name, value in self.fields.items()
            if name.strip().lower() in names and _trimmed(value) not in (None, "")
        ]
        for name, value in given[1:]:
            if _trimmed(value) != _trimmed(given[0][1]):
                raise InputError(
                    f"the row has both {given[0][0]!r} and {name!r}, with different values; "
                    "rename or remove the one that is not meant"
                )
        return given[0][1] if given else None


def read_rows(path: Path, encoding: str = "utf-8", columns: Collection[str] = ()) -> Iterator[Row]:
    """Every row that is not blank. A fault after which no row can be trusted raises `InputError`.

    A byte-order mark overrides `encoding`. `columns` are further names that tell a CSV's header from a title.
    """
    if not path.is_file():
        raise InputError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}")
    with path.open("rb") as raw:
        marked = json.detect_encoding(raw.read(4))
    try:
        file = path.open(encoding=encoding if marked == "utf-8" else marked, errors="surrogateescape")
    except LookupError:
        raise InputError(
            f"--encoding: {encoding!r} is not a text encoding; try cp1252, gbk or shift_jis"
        ) from None
    with file:
        try:
            start = file.read(_CHUNK).lstrip()
            file.seek(0)
            if re.match(r'\[|\{\s*\n\s*"', start):
                yield from _JsonStream(file).rows()
            elif re.search(r'\A\{|\A.*\n\s*\{\s*"', start):  # the first line may be the broken one
                yield from _json_lines(file)
            else:
                yield from _table(file, {*_COLUMNS, *(column.lower() for column in columns if column)})
        except InputError as error:
            raise InputError(f"{path}, {error}") from None
        except UnicodeError:
            raise InputError(f"{path} is not text in {file.encoding}; {_OTHER_ENCODING}") from None


def _trimmed(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _checked(text: str, line: int) -> str:
    if stray := _NOT_TEXT.search(text):
        line += text.count("\n", 0, stray.start())
        raise InputError(f"line {line}: not UTF-8 text, or has a NUL; {_OTHER_ENCODING}")
    _check_size(len(text.encode()), line)
    return text


def _check_size(size: int, line: int) -> None:
    if size > MAX_ROW_BYTES:
        raise InputError(
            f"line {line}: the row is over the limit of {MAX_ROW_BYTES:,} bytes; "
            "give images as paths, and check that every double quote is closed"
        )


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), ""), 1):
        yield line, _checked(text, line)


def _row(line: int, value: Any, fault: str | None) -> Row:
    if isinstance(value, dict):
        return Row(line, value, fault)
    return Row(line, {}, f"a row must be a JSON object, not {json.dumps(value)[:40]}")


def _invalid(error: Exception) -> str:
    cause = error.msg if isinstance(error, json.JSONDecodeError) else "too deeply nested, or a huge number"
    return f"not valid JSON ({cause.removesuffix(' at').removesuffix(' starting')})"


def _json_lines(file: TextIO) -> Iterator[Row]:
    decoder = KeyCheckingDecoder()
    for line, text in _lines(file):
        if text := text.lstrip("\ufeff").strip():  # `cat` leaves each file's byte-order mark in place
            try:
                yield _row(line, decoder.decode(text), decoder.fault)
            except (ValueError, RecursionError) as error:
                yield Row(line, {}, _invalid(error))


class _JsonStream:
    """Parses a JSON array, or indented objects one after another, with one element in memory at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1
        self._decoder = KeyCheckingDecoder()

    def rows(self) -> Iterator[Row]:
        if not self._take("["):
            while self._peek():
                yield self._value()
            return
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise InputError(f"line {self._line}: the JSON array lacks a ',' or its closing ']'")
        if self._peek():
            raise InputError(f"line {self._line}: text follows the JSON array; a row must be a JSON object")

    def _value(self) -> Row:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                # No JSON token spans lines, so more text cannot mend a fault on a complete line.
                at = getattr(error, "pos", self._at)
                if self._text.find("\n", at) >= 0 or not self._read():
                    line = self._line + self._text.count("\n", self._at, at)
                    raise InputError(f"line {line}: {_invalid(error)}") from None
            else:
                if end < len(self._text) or not self._read():  # a number may go on
                    row = _row(self._line, value, self._decoder.fault)
                    self._advance(end)
                    return row

    def _peek(self) -> str:
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _advance(self, end: int) -> None:
        _checked(self._text[self._at : end], self._line)
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def _read(self) -> bool:
        unparsed = _checked(self._text[self._at :], self._line)
        if more := self._file.read(max(_CHUNK, len(unparsed))):
            self._text, self._at = unparsed + more, 0
        return bool(more)


def _table(file: TextIO, columns: set[str]) -> Iterator[Row]:
    records = _records(_from_header(_lines(file), columns))
    line, header = next(records, (1, []))
    names = Counter(name.strip().lower() for name in header if name.strip())
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(f"line {line}: two columns are named {twice[0][:200]!r}; rename one")
    width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    unnamed = [at for at, name in enumerate(header[:width], 1) if not name.strip()]
    for line, cells in records:
        # A column without a name is kept only where it holds something, as the index that pandas writes does.
        fields = {name: cell for name, cell in zip(header, cells, strict=False) if name or cell}
        fault = None
        if "".join(cells[width:]).strip():
            fault = (
                f"the row has {len(cells)} cells, but the header names {width}; the header must come first, "
                "and text that holds the separator must be in double quotes"
            )
        elif len(filled := [at for at in unnamed if at <= len(cells) and cells[at - 1].strip()]) > 1:
            fault = (
                f"columns {filled[0]} and {filled[1]} both have a value but no name; name them in the header"
            )
        yield Row(line, fields, fault)


def _from_header(lines: Iterator[tuple[int, str]], columns: set[str]) -> Iterator[tuple[int, str]]:
    """Drops a title: what stands above the line with the most known columns, in fewer cells or one."""
    top = list(islice(lines, _TITLE_LINES))
    header = most = widest = 0
    for at, (_, text) in enumerate(top):
        if text.startswith("sep="):
            break
        split = next(csv.reader([text[:_CHUNK]], delimiter=max(_DELIMITERS, key=text.count)))
        cells = [name for cell in split if (name := cell.strip('" \n'))]
        if (known := len(columns & set(map(str.lower, cells)))) > most and widest < max(len(cells), 2):
            header, most = at, known
        widest = max(widest, len(cells))
    return chain(top[header:], lines)


def _records(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
    line, first = next(((n, text) for n, text in lines if text.strip(f'{_DELIMITERS}" \n')), (1, ""))
    delimiter = max(_DELIMITERS, key=first.count)
    if re.fullmatch(r"sep=.\n", first):  # Excel's hint
        delimiter, first = first[4], "\n"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    top, size, columns = line, 0, 0

    def metered() -> Iterator[str]:
        """Yields the lines and limits each row's size, since `csv` limits only a cell's."""
        nonlocal size
        for text in chain([first], (text for _, text in lines)):
            size += len(text.encode())
            _check_size(size, line)
            yield text

    reader = csv.reader(metered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                columns = columns or len(cells)
                if delimiter == "\t":
                    _check_quoted_tabs(cells, columns, line)
                yield line, cells
            line, size = top + reader.line_num, 0
    except csv.Error as error:
        cause = str(error).replace("\t", "\\t")
        raise InputError(f"line {line}: not valid CSV ({cause}); {_HOW_TO_QUOTE}") from None


def _check_quoted_tabs(cells: list[str], columns: int, line: int) -> None:
    """Many TSV writers quote nothing, so two double quotes in their text can pair up across cells or rows."""
    if any("\t" in cell and ("\n" in cell or len(cells) < columns) for cell in cells):
        raise InputError(
            f"line {line}: a double quote opens a cell that takes in the cells or rows after it; "
            f"{_HOW_TO_QUOTE}, or use JSON lines"
        )
