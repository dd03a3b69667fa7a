"""The text report of qnn-profile-viewer's HTP reader."""

import re
from collections.abc import Iterable

from htpflow.profiles.profile import Profile
from htpflow.profiles.readers.inferences import profile_of

MARK = re.compile(r"Input Log File Location:|Execute Stats?\b|OpId_\d+ \(cycles\)\s*:")
_FIGURE = re.compile(r"(\d{1,20})\s+(?:us|cycles|count)")


def read(lines: Iterable[str]) -> Profile:
    parts = (line.replace("\xa0", " ").rpartition(":") for line in lines)
    return profile_of(
        (name.strip(), int(figure[1]))
        for name, _, rest in parts
        if (figure := _FIGURE.fullmatch(rest.strip()))
    )
