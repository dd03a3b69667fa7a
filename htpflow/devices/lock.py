"""One job at a time per device, among all htpflow processes and users of this machine."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from htpflow.devices.address import Server, as_word
from htpflow.errors import ToolError

# Not TMPDIR, which differs between the processes that must meet here.
_LOCKS = Path("/tmp")


@contextmanager
def exclusive(server: Server, serial: str, seconds: float = 3600) -> Iterator[None]:
    """The lock is on a folder, which any user can open, and the kernel frees it when its holder dies."""
    try:
        identity = f"{socket.gethostbyname(server.host)}:{server.port}:{serial}"
        folder = _LOCKS / f"htpflow-device-{as_word(identity)}"
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ToolError(f"cannot lock device {server}:{serial}: {error}.") from error
    try:
        deadline = time.monotonic() + seconds
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise ToolError(
                    f"device {server}:{serial} is still in use by another htpflow after {seconds:g} s. "
                    "Run again when that one has finished."
                )
            time.sleep(0.1)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
