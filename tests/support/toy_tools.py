"""The toy pipeline's Actions. Every worker imports this module, so it imports little."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

from htpflow.errors import InputError


def shout(suffix=""):
    print("shouting")
    Path("out.txt").write_text(Path("in.txt").read_text().strip().upper() + suffix)
    return {"length": Path("out.txt").stat().st_size}


def roll(suffix=""):
    """Gives other bytes each time, as calibration may on another processor."""
    return shout(suffix + os.urandom(4).hex().upper())


def wait_for(path):
    """Tells that it has started, and shouts once `path` exists."""
    Path(f"{path}.{os.getpid()}").touch()
    while not Path(path).exists():
        time.sleep(0.01)
    return shout()


def misbehave(how, path=None):
    print("before the end")
    Path("out.txt").write_text("half")
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        Path(path).write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    elif how == "exit":
        os._exit(0)
    elif how == "refuse":
        raise InputError("no good")
    elif how == "edit":
        before = Path(path).read_bytes()
        Path(path).write_text("meanwhile")
        Path(path).write_bytes(before)
        return {"length": 4}
    raise KeyError("surprise")


def where_am_i():
    return {"pid": os.getpid(), "files": sorted(os.listdir()), "zone": os.environ["TZ"]}  # noqa: PTH208
