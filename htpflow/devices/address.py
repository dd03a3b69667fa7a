"""How users name adb servers and devices. Nothing here touches the network."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from htpflow.engine.digests import digest_bytes
from htpflow.errors import InputError

DEFAULT_PORT = 5037

_HOST = r"(?P<host>[\w.-]+)"
_SERVER = re.compile(rf"{_HOST}(?::(?P<port>[0-9]+))?")
_WITH_PORT = re.compile(rf"{_HOST}:(?P<port>[0-9]+):(?P<serial>.+)")
_WITH_HOST = re.compile(rf"{_HOST}:(?P<serial>.+)")
_NETWORK_SERIAL = re.compile(r"[\w.-]+:[0-9]{1,5}")


@dataclass(frozen=True)
class Server:
    host: str
    port: int = DEFAULT_PORT

    def __post_init__(self) -> None:
        if not 0 < self.port < 65536:
            raise InputError(f"the adb server {self} has no valid port. Ports go from 1 to 65535.")

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Address:
    """A device's address. With no `server`, it is on whichever known server has the serial."""

    serial: str
    server: Server | None = None

    def __str__(self) -> str:
        return f"{self.server}:{self.serial}" if self.server else self.serial


def parse_server(text: str) -> Server:
    if match := _SERVER.fullmatch(text):
        return Server(match["host"], int(match["port"] or DEFAULT_PORT))
    raise InputError(f"{text!r} is not an adb server. Write host or host:port.")


def known_servers(listed: Iterable[str] = ()) -> tuple[Server, ...]:
    """The servers that are listed, or else the one that adb itself would use."""
    host = os.environ.get("ANDROID_ADB_SERVER_ADDRESS") or "127.0.0.1"
    port = os.environ.get("ANDROID_ADB_SERVER_PORT") or DEFAULT_PORT
    return tuple(dict.fromkeys(map(parse_server, tuple(listed) or (f"{host}:{port}",))))


def readings(device: str) -> tuple[Address, ...]:
    """What `serial`, `host:serial` or `host:port:serial` can mean, in the order to try.

    A serial may hold colons. `10.0.0.7:5555` is a device on the network, never serial 5555 on that host.
    """
    if not device or not device.isprintable() or " " in device:
        raise InputError(f"{device!r} is not a device. Write serial, host:serial or host:port:serial.")
    if match := _WITH_PORT.fullmatch(device):
        return (Address(match["serial"], Server(match["host"], int(match["port"]))),)
    if (match := _WITH_HOST.fullmatch(device)) and not _NETWORK_SERIAL.fullmatch(device):
        return Address(device), Address(match["serial"], Server(match["host"]))
    return (Address(device),)


def as_word(text: str) -> str:
    """Escape `text` as one word of a task's name, which is a folder's name too.

    Different texts stay different.
    """
    word = re.sub(r"[^A-Za-z0-9.-]", "_", text).lstrip(".-")
    reversible = word.replace("_", ":") == text
    return word if reversible else f"{word}+{digest_bytes(text.encode())[:6]}"
