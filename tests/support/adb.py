"""Real adb servers, each with a real adbd for a phone, in a network namespace that holds nothing else.

The test's own thread moves into that namespace, and so does whatever it starts: no address, adb's default
included, leads outside. A phone's shell is this machine's, and its storage is a folder that it sees as /mnt.
"""

import ctypes
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from htpflow.devices.adb import calling
from htpflow.devices.address import Server
from htpflow.devices.device import Device

UNPACKED = Path(__file__).parents[2] / ".ci/cache/adb"
TOOLS = UNPACKED / "usr/lib/android-sdk/platform-tools"
LIBRARIES = UNPACKED / f"usr/lib/{platform.machine()}-linux-gnu"
FOLDER = "/mnt/htpflow"
CLONE_NEWNET = 0x40000000


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


@contextmanager
def private_network():
    if sys.platform != "linux":
        unavailable("device tests need Linux's network namespaces")
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as outside:
        if libc.unshare(CLONE_NEWNET):
            unavailable(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNET) == 0


def listening(port):
    rows = (line.split() for kind in ("tcp", "tcp6") for line in _lines(f"/proc/thread-self/net/{kind}"))
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def _lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


class Phone:
    """An adbd that calls itself `soc`, and the adb server that it is attached to."""

    def __init__(self, home, soc, server_port, port):
        self.home, self.port = home, port
        self.server = Server("127.0.0.1", server_port)
        self.serial = f"127.0.0.1:{port}"
        self.device = Device(self.server, self.serial)
        self.name = str(self.device)
        self.storage = home / "storage"
        self.daemon = self.adb = None
        self.storage.mkdir(parents=True)
        (home / "bin").mkdir()
        self.install("getprop", f'[ "$1" != ro.soc.model ] || cat "{home}/soc"')
        self.become(soc)

    def install(self, program, script):
        path = self.home / "bin" / program
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    def become(self, soc):
        (self.home / "soc").write_text(f"{soc}\n")

    def plug_in(self):
        # As the first process of a PID namespace, adbd takes all its children with it when it dies.
        isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        launcher = [sys.executable, "-IS", Path(__file__).with_name("adb_daemon.py")]
        self.daemon = self._start(
            [*isolated, *launcher, self.storage, TOOLS / "adbd"], ADBD_PORT=str(self.port)
        )
        if not self.adb:
            server = [TOOLS / "adb", "-L", f"tcp:localhost:{self.server.port}", "server", "nodaemon"]
            self.adb = self._start(server, ADB_MDNS="0", ADB_EMU="0", ADB_USB="0")
        wait_until(lambda: listening(self.port) or self.daemon.poll() is not None, "adbd")
        if self.daemon.poll() is not None:
            unavailable(f"adbd cannot run here: {(self.home / 'log').read_text()}")
        wait_until(lambda: listening(self.server.port), "the adb server")
        with calling(self.server, "the rig", "connecting", 60) as client:
            client.disconnect(self.serial)
            client.connect(self.serial)
            wait_until(lambda: [each.state for each in client.list()] == ["device"], "the device")

    def unplug(self):
        _end(self.daemon)
        wait_until(lambda: not listening(self.port), "adbd to end")

    def close(self):
        _end(self.daemon)
        _end(self.adb)

    def shell(self, script):
        with calling(self.server, "the rig", script, 60) as client:
            result = client.device(self.serial).shell2(script, v2=True)
        assert result.returncode == 0, result.output
        return result.output

    @contextmanager
    def dropping_at(self, pattern):
        """Unplugged as soon as its storage has a file that matches, and plugged in again after the block."""
        over = threading.Event()

        def watch():
            while not over.wait(0.005):
                with suppress(FileNotFoundError):
                    if any(self.storage.glob(pattern)):
                        return self.unplug()
            return None

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
        assert self.daemon.poll() is not None, f"{pattern} never appeared"
        self.plug_in()

    @contextmanager
    def frozen(self):
        os.killpg(self.daemon.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self.daemon.pid, signal.SIGCONT)

    @contextmanager
    def with_room_for(self, kilobytes):
        self.shell(f"mount -t tmpfs -o size={kilobytes}k tmpfs /mnt")
        yield
        self.shell("umount /mnt")

    def _start(self, command, **settings):
        environment = {
            "PATH": f"{self.home / 'bin'}:/usr/bin:/bin",
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "LD_LIBRARY_PATH": f"{LIBRARIES / 'android'}:{LIBRARIES}",
            **settings,
        }
        with (self.home / "log").open("ab") as log:
            return subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _end(process):
    if process and process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def attach(tmp_path, monkeypatch):
    """`attach(soc)` plugs a phone into an adb server of its own."""
    if not (TOOLS / "adbd").exists():
        unavailable("adb and adbd are not unpacked: run .ci/fetch-adb")
    for variable in ("ANDROID_ADB_SERVER_ADDRESS", "ANDROID_ADB_SERVER_PORT"):
        monkeypatch.delenv(variable, raising=False)
    phones = []
    with private_network(), ExitStack() as stack:

        def attach(soc, server_port=None):
            number = len(phones) + 1
            phone = Phone(tmp_path / f"phone{number}", soc, server_port or 6000 + number, 7000 + number)
            phones.append(phone)
            stack.callback(phone.close)
            phone.plug_in()
            return phone

        yield attach


@pytest.fixture
def phone(attach):
    return attach("SM8650")
