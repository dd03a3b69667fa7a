"""QNN profiling logs: qnn-profile-viewer's text and CSV, and the CSV of ONNX Runtime's QNN provider."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Run, Runs, Total, quantile
from htpflow.text import counted

Event = tuple[str, int]
TEXT_MARK = re.compile(r"Input Log File Location:|Execute Stats?\b|OpId_\d+ \(cycles\)\s*:")
_FIGURE = re.compile(r"(\d{1,20})\s+(?:us|cycles|count)")
CSV_MARK = re.compile(r"Event[ _]Identifier", re.IGNORECASE)
# Every figure is a whole number, so a spreadsheet's separators can only be grouping.
_NUMBER = re.compile(r"(\d{1,20}|\d{1,3}(?:[,.'\u2019\s]\d{3}){1,6})(?:[.,]0{1,2})?")
_START = "number of hvx threads used"
_CYCLES = "accelerator (execute) time (cycles)"
_USEC = "accelerator (execute) time"
_EXECUTE_USEC = "accelerator (execute excluding wait) time"
_RPC = "rpc (execute) time"
_OP = re.compile(r"(?:(.*)[: ])?(OpId_\d+) \(cycles\)", re.IGNORECASE | re.DOTALL)
_NO_DEVICE = (
    "The log has no RPC time, so it may come from the x86 emulator, whose figures are host timings "
    "that say nothing of a device."
)


def read_text(lines: Iterable[str]) -> Profile:
    parts = (line.replace("\xa0", " ").rpartition(":") for line in lines)
    return _profile(
        (name.strip(), int(figure[1]))
        for name, _, rest in parts
        if (figure := _FIGURE.fullmatch(rest.strip()))
    )


def read_csv(lines: Iterable[str]) -> Profile:
    try:
        return _profile(_csv_events(iter(lines)))
    except csv.Error as error:
        raise InputError(f"a damaged CSV file: {error}. Export it again.") from error


def _csv_events(lines: Iterator[str]) -> Iterator[Event]:
    start, header = next(((n, line) for n, line in enumerate(lines, 1) if CSV_MARK.search(line)), (0, ""))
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


@dataclass
class _Inference:
    totals: dict[str, int] = field(default_factory=dict)
    ops: dict[tuple[str, str], int] = field(default_factory=dict)

    @property
    def run(self) -> Run:
        return Run(self.totals.get(_USEC), self.totals.get(_CYCLES, sum(self.ops.values()) or None))

    def repeats(self, name: str, value: int) -> bool:
        """Whether this inference has the event already, so that a new one starts.

        ONNX Runtime prints an inference's cycles twice, before and after its ops, and that does not count.
        """
        echo = name == _CYCLES and self.totals.get(name) == value and _USEC not in self.totals
        return name in self.totals and not echo


def _profile(events: Iterable[Event]) -> Profile:
    """The inferences as a Profile.

    The log's "cycles" are the sum over ops, so they are `work_cycles`. It has no elapsed cycles.
    """
    inferences = [inference for inference in _split(events) if inference.run != Run()]
    if not inferences:
        raise InputError(
            "this profiling log holds no inference. Run the graph with --profiling_level detailed."
        )
    cold, *later = inferences
    warm = [inference for inference in later if inference.ops.keys() == cold.ops.keys()]
    measured = any(_RPC in inference.totals for inference in inferences)
    notes = [] if measured else [_NO_DEVICE]
    if others := len(later) - len(warm):
        notes.append(f"Left out: {counted(others, 'inference')} of another graph, or cut short.")
    total = Total(
        work_cycles=cold.run.work_cycles, usec=cold.run.usec, execute_usec=cold.totals.get(_EXECUTE_USEC)
    )
    ops = tuple(
        Op(
            node=node or op_id,
            cycles=cycles,
            warm_cycles=round(quantile((run.ops[node, op_id] for run in warm), 0.5)) if warm else None,
        )
        for (node, op_id), cycles in cold.ops.items()
    )
    runs = Runs(cold.run, tuple(inference.run for inference in warm))
    return Profile("optrace", None, measured, total, ops, runs, tuple(notes))


def _split(events: Iterable[Event]) -> list[_Inference]:
    """Group events by inference. One ends where the next starts, or where one of its events comes again."""
    inferences = [_Inference()]
    for text, value in events:
        name = text.casefold()
        if op := _OP.fullmatch(text):
            key = (op[1] or "", op[2])
            if key in inferences[-1].ops:
                inferences.append(_Inference())
            inferences[-1].ops[key] = value
        elif name in (_START, _RPC, _CYCLES, _USEC, _EXECUTE_USEC):
            if (name == _START and inferences[-1].run != Run()) or inferences[-1].repeats(name, value):
                inferences.append(_Inference())
            inferences[-1].totals[name] = value
    return inferences
