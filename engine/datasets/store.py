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
from .results import Manifest, Saved, beside, read_results, stored_at

_JOURNAL_BYTES = 2**20


def stored_manifest(output: Path) -> Manifest | None:
    """The manifest of the run at `output`, or None if nothing is saved there."""
    rows = stored_at(output)
    begun = output.is_file() and rows.is_file() and (rows.stat().st_size or beside(rows, "journal").exists())
    return Manifest.read(output) if begun else None


class Store:
    """An output file with its manifest and journal. No file changes until `start` or `resume` is called."""

    def __init__(self, output: Path) -> None:
        self._output, self._journal = stored_at(output).resolve(), beside(stored_at(output), "journal")
        if stored_at(output) != output and self._output.exists() and self._output.stat().st_size:
            Manifest.read(output)  # It refuses a file of that name that is not ours to replace.
        self._written = 0
        self._offsets: dict[int, int] = {}
        """Where each row that is still to reach the output starts in the journal, by its index."""
        self._journal_size = 0
        """The journal's size in bytes, without a torn last line."""
        self.manifest = stored_manifest(output)
        if self.manifest:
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
            lock = FileLock(beside(stored_at(output), "lock"), blocking=False).acquire()
        except Timeout:
            raise InputError(
                f"another run is writing {output}; wait for it, or name another output"
            ) from None
        with lock:
            yield cls(output)

    def rows(self) -> Iterator[Saved | None]:
        """The latest result of each row from the first on, and None where there is none. It never ends."""
        written, count = read_results(self._output), self._written
        for index in range(2**63):
            row = next(written) if index < count else None
            yield Saved.decode(self._journalled(index)) if index in self._offsets else row

    def start(self, manifest: Manifest) -> None:
        """Replaces whatever was there by an empty run."""
        with self._writing():
            self._journal.unlink(missing_ok=True)
            self._output.write_bytes(b"")
        self._written, self._offsets, self._journal_size = 0, {}, 0
        self.write_manifest(manifest)

    def resume(self) -> None:
        """Drops the torn last line of the output and of the journal, so that both can be appended to."""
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
                os.truncate(self._journal, self._journal_size)
            self._drain()

    def write_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifest:
            with self._writing():
                self._replace(Manifest.path(self._output), [manifest.encode()])
            self.manifest = manifest

    def put(self, index: int, row: Saved) -> None:
        """Saves a row. Once this returns, killing the process does not lose it."""
        with self._writing():
            if index == self._written:
                self._extend(row.encode())
                self._drain()
            else:
                entry = b"%d %s" % (index, row.encode())
                _append(self._journal, entry)
                self._offsets[index], self._journal_size = self._journal_size, self._journal_size + len(entry)
            if not self._offsets and self._journal_size > _JOURNAL_BYTES:
                self._drop_journal()

    def finish(self) -> None:
        """Merges the retried rows into the output and deletes the journal. Every row must have a result."""
        with self._writing():
            if self._offsets:
                self._replace(self._output, self._merged())
            self._drop_journal()

    def _merged(self) -> Iterator[bytes]:
        with self._output.open("rb") as file:
            for index, line in enumerate(file):
                yield self._journalled(index) if index in self._offsets else line

    def _extend(self, line: bytes) -> None:
        _append(self._output, line)
        self._offsets.pop(self._written, None)
        self._written += 1

    def _drain(self) -> None:
        while self._written in self._offsets:
            self._extend(self._journalled(self._written))

    def _read_journal(self) -> None:
        if not self._journal.exists():
            return
        with self._journal.open("rb") as file:
            for entry in file:
                index, _, line = entry.partition(b" ")
                if not (index.isdigit() and line.endswith(b"\n") and Saved.decode(line)):
                    break
                self._offsets[int(index)] = self._journal_size
                self._journal_size += len(entry)
        # An entry that has since reached the output is obsolete, unless it is there to replace a failure.
        for at, row in enumerate(read_results(self._output)):
            if row.error is None:
                self._offsets.pop(at, None)

    def _journalled(self, index: int) -> bytes:
        with self._journal.open("rb") as file:
            file.seek(self._offsets[index])
            return file.readline().partition(b" ")[2]

    def _drop_journal(self) -> None:
        with self._output.open("ab") as file:
            os.fsync(file)
        self._journal.unlink(missing_ok=True)
        self._offsets, self._journal_size = {}, 0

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
