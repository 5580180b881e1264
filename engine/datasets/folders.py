"""A folder of images, as rows."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from .rows import Row

# A format that Pillow lacks, such as HEIC, is listed too. Its row then fails, and so is not passed over.
_SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .jp2 .jxl .ppm .pgm
    .pbm""".split()  # noqa: SIM905
)


def image_rows(folder: Path) -> Iterator[Row]:
    """Each image in the folder and below it, in the order of the paths' parts. Hidden ones are left out."""
    empty = True
    for name in _names(folder, "", {folder.resolve()}):
        empty = False
        yield Row(None, {"image": name}, image=(folder / name).absolute())
    if empty:
        raise InputError(f"{folder} holds no images, and no Parquet files or saved dataset")


def has_images(folder: Path) -> bool:
    return any(_names(folder, "", {folder.resolve()}))


def _names(folder: Path, prefix: str, ancestors: set[Path]) -> Iterator[str]:
    """`ancestors` keeps a link from leading round in a circle."""
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (names take a fraction of the memory of paths)
        path = folder / name
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if not path.is_dir():
            yield from [prefix + name] if path.suffix.lower() in _SUFFIXES else []
        elif (real := path.resolve()) not in ancestors:
            yield from _names(path, f"{prefix}{name}/", ancestors | {real})
