"""adbutils, with two things that it lacks: a deadline, and never starting an adb server."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import adbutils

from htpflow.devices.address import Server
from htpflow.errors import ToolError

# What adbutils raises when a peer goes away or does not speak adb.
_BROKEN = (adbutils.AdbError, EOFError, OSError, AssertionError, struct.error, ValueError)


class _Connection(adbutils.AdbConnection):  # type: ignore[misc]
    def __init__(self, host: str, port: int) -> None:
        self.address = (host, port)
        super().__init__(host, port)

    def _safe_connect(self) -> socket.socket:
        """Connect without adbutils' fallback, which runs `adb start-server` even for a remote server."""
        connection = socket.create_connection(self.address, timeout=5)
        connection.settimeout(None)
        return connection


class _Client(adbutils.AdbClient):  # type: ignore[misc]
    """An adb client with one overall deadline.

    adbutils' timeouts restart at each read. So the sockets get none, and `expire` closes them instead.
    """

    def __init__(self, server: Server) -> None:
        super().__init__(server.host, server.port)
        self.expired = False
        self.connections: list[_Connection] = []

    def make_connection(self, timeout: float | None = None) -> _Connection:
        connection = _Connection(self.host, self.port)
        self.connections.append(connection)
        if self.expired:
            self.expire()
        return connection

    def expire(self) -> None:
        self.expired = True
        for connection in self.connections:
            with suppress(*_BROKEN):
                connection.conn.shutdown(socket.SHUT_RDWR)


@contextmanager
def calling(server: Server, subject: str, doing: str, seconds: float) -> Iterator[adbutils.AdbClient]:
    """A client for one call, which ends within `seconds`. Any failure becomes a ToolError."""
    client = _Client(server)
    timer = threading.Timer(seconds, client.expire)
    timer.daemon = True
    timer.start()
    try:
        yield client
    except _BROKEN as error:
        if client.expired:
            problem = f"{subject} did not finish {doing} within {seconds:g} s. Check that it responds."
        elif not client.connections:
            problem = (
                f"no adb server answers at {server} ({_reason(error)}). "
                "Start one there with `adb start-server`, or `adb -a start-server` to serve other machines."
            )
        else:
            problem = (
                f"{subject} dropped while {doing} ({_reason(error)}). "
                "Check its cable or network and `htpflow devices`, then run again."
            )
        raise ToolError(problem) from error
    finally:
        timer.cancel()
        timer.join()
        for connection in client.connections:
            connection.close()


def _reason(error: Exception) -> str:
    told = isinstance(error, adbutils.AdbError | OSError) and str(error)
    return told or "the connection closed"
