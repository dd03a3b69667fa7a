"""Finds devices on any number of adb servers, and reserves one for a job."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import lock_descriptor

from htpflow.devices.adb import calling
from htpflow.devices.address import Server, as_word, readings
from htpflow.devices.device import Device
from htpflow.errors import InputError, ToolError
from htpflow.spec.target import Soc
from htpflow.text import listing

READY = "device"
# A fixed path, since TMPDIR can differ between the processes that must share these locks.
_LOCKS = Path("/tmp")


@dataclass(frozen=True)
class Attached:
    """A device that an adb server lists.

    `state` is adb's word: device, offline, unauthorized. `model` is the device's own name for its SoC.
    """

    device: Device
    state: str
    soc: Soc | None = None
    model: str | None = None


@dataclass(frozen=True)
class Survey:
    """The devices that were found. `problems` has a message for each server or device that did not answer."""

    attached: tuple[Attached, ...]
    problems: tuple[str, ...]

    def summary(self) -> str:
        found = listing(f"{each.device} ({each.model or each.state})" for each in self.attached)
        return " ".join((f"Attached: {found or 'none'}.", *self.problems))


def survey(servers: Sequence[Server], *, ask_soc: bool = True) -> Survey:
    problems: list[str] = []

    def listed(server: Server) -> list[Attached]:
        try:
            with calling(server, f"the adb server at {server}", "listing its devices", 10) as client:
                return [Attached(Device(server, each.serial), each.state) for each in client.list()]
        except ToolError as error:
            problems.append(str(error))
            return []

    def described(each: Attached) -> Attached:
        if not ask_soc or each.state != READY:
            return each
        try:
            return Attached(each.device, each.state, *each.device.describe())
        except ToolError as error:
            problems.append(str(error))
            return Attached(each.device, "unresponsive")

    with ThreadPoolExecutor(16) as pool:
        found = [each for devices in pool.map(listed, servers) for each in devices]
        attached = tuple(pool.map(described, found))
    return Survey(attached, tuple(sorted(problems)))


def find_device(name: str, servers: Sequence[Server]) -> Device:
    """The device that `serial`, `host:serial` or `host:port:serial` names."""
    for address in readings(name):
        seen = survey((address.server,) if address.server else servers, ask_soc=False)
        matches = [each for each in seen.attached if each.device.serial == address.serial]
        if len(matches) > 1:
            raise InputError(
                f"{name} is on several adb servers. Name one: {listing(str(m.device) for m in matches)}."
            )
        if matches and matches[0].state != READY:
            raise ToolError(
                f"device {name} is {matches[0].state}. Reconnect or authorize it, then run again."
            )
        if matches:
            return matches[0].device
    raise ToolError(f"device {name} is not attached. {seen.summary()}")


def device_for(soc: Soc, name: str | None, servers: Sequence[Server]) -> Device:
    """The named device, which must be a `soc`, or else the first attached one that is."""
    if name is None:
        seen = survey(servers)
        if device := next((each.device for each in seen.attached if each.soc == soc), None):
            return device
        raise ToolError(f"no {soc.name} is attached. {seen.summary()}")
    device = find_device(name, servers)
    if (actual := device.soc()) != soc:
        raise InputError(
            f"device {name} is a {actual.name}, but this job is for a {soc.name}. Name a device with that "
            "SoC. If another device has taken this one's place, run again with --force."
        )
    return device


@contextmanager
def reserved(soc: Soc, name: str | None, servers: Sequence[Server]) -> Iterator[Device]:
    """As `device_for`, and lock the device against other jobs until the block ends."""
    device = device_for(soc, name, servers)
    with exclusive(device.server, device.serial):
        yield device


@contextmanager
def exclusive(server: Server, serial: str, seconds: float = 3600) -> Iterator[None]:
    """Lock a device against all of this machine's users. The lock is a folder, which they can all open."""
    with ExitStack() as stack:
        try:
            identity = f"{socket.gethostbyname(server.host)}:{server.port}:{serial}"
            (folder := _LOCKS / f"htpflow-device-{as_word(identity)}").mkdir(exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_NOFOLLOW))
        except OSError as error:
            raise ToolError(f"cannot lock device {server}:{serial}: {error}.") from error
        with suppress(PermissionError):  # Whatever the umask. Only the folder's owner can do this.
            os.fchmod(descriptor, 0o755)
        deadline = time.monotonic() + seconds
        while not lock_descriptor(descriptor, blocking=False):
            if time.monotonic() > deadline:
                raise ToolError(
                    f"device {server}:{serial} is still in use by another htpflow after {seconds:g} s. "
                    "Run again when that one has finished."
                )
            time.sleep(0.1)
        yield
