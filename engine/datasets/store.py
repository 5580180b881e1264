"""An output file that survives being stopped at any byte.

Rows go to the output in input order. One that cannot go there yet, because it finished ahead of its
predecessors or replaces a failed row, goes to a journal first. Both files only grow, by whole lines, so the
worst that a crash leaves is a torn last line. Anything else is written beside its target and renamed over it.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import InputError
from .results import Manifest, Saved, beside, read_results

_JOURNAL_BYTES = 2**20


class Store:
    """Reads nothing but what is there, and changes nothing until `start` or `resume`."""

    def __init__(self, output: Path) -> None:
        self._output, self._journal = output.resolve(), beside(output, "journal")
        self._written = 0
        self._waiting: dict[int, int] = {}
        """Offsets into the journal, by row index."""
        self._whole = 0
        """Bytes of the journal that are whole lines."""
        self.manifest: Manifest | None = None
        if output.exists() and (output.stat().st_size or self._journal.exists()):
            self.manifest = Manifest.read(output)
            self._written = sum(1 for _ in read_results(output))
            self._read_journal()

    @classmethod
    @contextmanager
    def locked(cls, output: Path) -> Iterator["Store"]:
        if not output.resolve().parent.is_dir():
            raise InputError(f"the folder of the output {output} does not exist")
        if output.exists() and not output.is_file():
            raise InputError(f"the output {output} is not a regular file; name a file that can be resumed")
        try:
            held = FileLock(beside(output, "lock"), blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"another run is writing {output}; wait for it, or name another output"
            ) from None
        with held:
            yield cls(output)

    def rows(self) -> Iterator[Saved | None]:
        """The latest result of each row from the first on, and None where there is none. It never ends."""
        written, count = read_results(self._output), self._written
        for index in range(2**63):
            row = next(written) if index < count else None
            yield Saved.decode(self._journalled(index)) if index in self._waiting else row

    def start(self, manifest: Manifest) -> None:
        """An empty run, in place of whatever was there."""
        with self._writing():
            self._journal.unlink(missing_ok=True)
            self._output.write_bytes(b"")
        self._written, self._waiting, self._whole = 0, {}, 0
        self.describe(manifest)

    def resume(self) -> None:
        """Mends torn last lines."""
        with self._writing():
            with self._output.open("r+b") as file:
                last = b""
                for _ in range(self._written):
                    last = file.readline()
                end = file.tell()
                if file.read(1):
                    file.truncate(end)
                elif last and not last.endswith(b"\n"):
                    file.write(b"\n")
            if self._journal.exists():
                os.truncate(self._journal, self._whole)
            self._drain()

    def describe(self, manifest: Manifest) -> None:
        if manifest != self.manifest:
            with self._writing():
                self._replace(Manifest.path(self._output), [manifest.encode()])
            self.manifest = manifest

    def put(self, index: int, row: Saved) -> None:
        """Once this returns, the row outlives the process."""
        with self._writing():
            if index == self._written:
                self._extend(row.encode())
                self._drain()
            else:
                entry = b"%d %s" % (index, row.encode())
                _append(self._journal, entry)
                self._waiting[index], self._whole = self._whole, self._whole + len(entry)
            if not self._waiting and self._whole > _JOURNAL_BYTES:
                self._drop_journal()

    def finish(self) -> None:
        """Once every row has a result: swaps in those that were retried, and leaves no journal."""
        with self._writing():
            if self._waiting:
                self._replace(self._output, self._merged())
            self._drop_journal()

    def _merged(self) -> Iterator[bytes]:
        with self._output.open("rb") as file:
            for index, line in enumerate(file):
                yield self._journalled(index) if index in self._waiting else line

    def _extend(self, line: bytes) -> None:
        _append(self._output, line)
        self._waiting.pop(self._written, None)
        self._written += 1

    def _drain(self) -> None:
        while self._written in self._waiting:
            self._extend(self._journalled(self._written))

    def _read_journal(self) -> None:
        if not self._journal.exists():
            return
        with self._journal.open("rb") as file:
            for entry in file:
                index, _, line = entry.partition(b" ")
                if not (index.isdigit() and line.endswith(b"\n") and Saved.decode(line)):
                    break
                self._waiting[int(index)] = self._whole
                self._whole += len(entry)
        # An entry that has since reached the output is spent, unless it is there to replace a failure.
        for at, row in enumerate(read_results(self._output)):
            if row.error is None:
                self._waiting.pop(at, None)

    def _journalled(self, index: int) -> bytes:
        with self._journal.open("rb") as file:
            file.seek(self._waiting[index])
            return file.readline().partition(b" ")[2]

    def _drop_journal(self) -> None:
        with self._output.open("ab") as file:
            os.fsync(file)
        self._journal.unlink(missing_ok=True)
        self._waiting, self._whole = {}, 0

    def _replace(self, path: Path, lines: Iterable[bytes]) -> None:
        draft = beside(self._output, "draft")
        try:
            with draft.open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file)
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write {self._output}: {error.strerror}; "
                "the rows saved so far are safe, and the same command resumes",
            ) from error


def _append(path: Path, line: bytes) -> None:
    with path.open("ab") as file:
        file.write(line)
