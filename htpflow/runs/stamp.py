"""Lets an idle run tell that report.html is current, with no report code loaded and no file read."""

from htpflow.engine.action import File
from htpflow.engine.digests import digest_bytes, digest_json
from htpflow.engine.history import note_name
from htpflow.engine.outputs import REPORT
from htpflow.engine.session import Session


class ReportReceipt:
    """The report's digest, with that of the build it shows.

    The report is written last, so a killed run can leave the old one in a folder that is otherwise right.
    """

    def __init__(self, session: Session, group: str) -> None:
        folder, self._store = session.outputs[group].folder, session.store
        self._report, self._name = folder / REPORT, note_name("report", folder, session.store.root)
        self._shown = [
            [name, content.digest if isinstance(content, File) else digest_bytes(content)]
            for result in map(session.probe, session.groups[group])
            if result.artifacts_in_place
            for name, content in result.contents.items()
        ]

    def holds(self) -> bool:
        return self._report.is_file() and self._store.notes.get(self._name) == self._digest()

    def save(self) -> None:
        self._store.notes.put(self._name, self._digest())

    def _digest(self) -> bytes:
        return digest_json([self._store.digests.digest(self._report), self._shown]).encode()
