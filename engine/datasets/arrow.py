"""Streams the rows of Parquet files, and of datasets that `save_to_disk` wrote."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..text_files import read_json
from .folders import has_images
from .rows import Row

_BATCH_ROWS = 16


def arrow_files(path: Path) -> list[Path]:
    """Returns the files that hold the rows, in order, or none if the path is something else."""
    if path.is_file():
        with path.open("rb") as file:
            return [path] if file.read(5) == b"PAR1\x15" or path.suffix == ".parquet" else []
    if (path / "dataset_dict.json").is_file():
        splits = read_json(path / "dataset_dict.json")["splits"]
        if len(splits) != 1:
            raise InputError(f"{path} has the splits {', '.join(splits)}; name one, as in {path / splits[0]}")
        path = path / splits[0]
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [path / file["filename"] for file in read_json(path / "state.json")["_data_files"]]
    files = sorted(path.glob("[!.]*.parquet"))
    return [] if files and has_images(path) else files  # Beside photographs, they are only notes on those.


def arrow_rows(files: Sequence[Path]) -> Iterator[Row]:
    try:
        import pyarrow
    except ImportError:
        raise InputError(
            f"{files[0]} needs pyarrow; in contrafuse's folder, run pip install '.[arrow]'"
        ) from None
    for path in files:
        try:
            for batch in _batches(path):
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield from (Row(None, row) for row in batch.slice(start, _BATCH_ROWS).to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _batches(path: Path) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    with path.open("rb") as file:
        if path.suffix == ".arrow":
            yield from ipc.open_stream(file)
        else:  # With a buffer, a row group is read a page at a time.
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from reader.iter_batches(_BATCH_ROWS, use_threads=False)
