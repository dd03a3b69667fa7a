"""The CSV of qnn-profile-viewer, and the one of ONNX Runtime's QNN provider."""

import csv
import re
from collections.abc import Iterable, Iterator

from htpflow.errors import InputError
from htpflow.profiles.profile import Profile
from htpflow.profiles.readers.inferences import Event, profile_of

MARK = re.compile(r"Event[ _]Identifier", re.IGNORECASE)
# Every figure is a whole number, so a spreadsheet's separators can only be grouping.
_NUMBER = re.compile(r"(\d{1,20}|\d{1,3}(?:[,.'\u2019\s]\d{3}){1,6})(?:[.,]0{1,2})?")


def read(lines: Iterable[str]) -> Profile:
    try:
        return profile_of(_events(iter(lines)))
    except csv.Error as error:
        raise InputError(f"a damaged CSV file: {error}. Export it again.") from error


def _events(lines: Iterator[str]) -> Iterator[Event]:
    start, header = next(((n, line) for n, line in enumerate(lines, 1) if MARK.search(line)), (0, ""))
    delimiter = max(",;\t|", key=header.count)
    titles = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True), [])
    columns = [title.strip().casefold().replace("_", " ") for title in titles]
    if "time" not in columns or "event identifier" not in columns:
        raise InputError(f"line {start}: the header needs the columns Time and Event Identifier.")
    time, name = columns.index("time"), columns.index("event identifier")
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in rows:
        if len(row) <= max(time, name):
            continue
        # Neither writer quotes a name that holds a comma.
        cells = row[name:] if name == len(columns) - 1 else [row[name]]
        event = delimiter.join(cells).rstrip(delimiter).strip()
        if number := _NUMBER.fullmatch(row[time].strip()):
            yield event, int(re.sub(r"\D", "", number[1]))
        elif event.casefold().endswith(("(cycles)", "(execute) time")):
            raise InputError(
                f"line {start + rows.line_num}: Time is {row[time]!r}, not a whole number. "
                "Use the file as the tool wrote it."
            )
