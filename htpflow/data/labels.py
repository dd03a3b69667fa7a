"""The class of each image: from a labels file, or from the folders that the images are in."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from htpflow.errors import InputError, did_you_mean


def folder_classes(folders: Sequence[str]) -> list[int | None]:
    """A folder's class is the number that it is named by, or else its place in sorted order."""
    if not all(folders):
        return [None] * len(folders)
    names = sorted(set(folders))
    numbered = all(name.isdecimal() for name in names)
    index = {name: int(name) if numbered else place for place, name in enumerate(names)}
    return [index[folder] if numbered or len(names) > 1 else None for folder in folders]


def label_table(lines: Sequence[str]) -> dict[str, int]:
    """Lines of "<image or folder> <class index>", or a line for each class that starts with its folder."""
    pairs = [re.fullmatch(r"(.+?)[\s,]+(\d{1,9})", line) for line in lines]
    if all(pairs):
        return {pair[1]: int(pair[2]) for pair in pairs if pair}
    return {name: index for index, line in enumerate(lines) for name in (line.split()[0], line)}


def label(table: Mapping[str, int], labels: str, image: str, folder: str) -> int:
    for key in (image, posixpath.basename(image), folder):
        if key in table:
            return table[key]
    raise InputError(f"{labels} gives no class for {image}.{did_you_mean(folder or image, table)}")
