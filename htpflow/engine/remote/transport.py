"""Bytes to and from a URL. Every call has a time limit.

A library's error text may quote a password, a key or a signed URL, so only the kind of error is reported.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from htpflow.engine.remote.address import Address
from htpflow.engine.settings import number_from_environment
from htpflow.errors import HtpflowError, ToolError

T = TypeVar("T")
Tick = Callable[[], None]

_BLOCK_BYTES = 8 << 20
_DEFAULT_TIMEOUT_S = 20
_POLL_S = 0.1
_TRANSFERS = 8


class Unavailable(Exception):
    """The cache cannot be used. The message completes a sentence that starts with the cache's name."""


class Transport:
    """Reads and writes files at one URL.

    A call is given up once it has made no progress for `timeout_s`, or once `stopped` is set.
    """

    def __init__(self, address: Address) -> None:
        self.timeout_s = number_from_environment("HTPFLOW_REMOTE_TIMEOUT") or _DEFAULT_TIMEOUT_S
        self.stopped = False
        self._address = address
        self._connecting = threading.Lock()
        self._transfers = threading.Semaphore(_TRANSFERS)
        self._files: Any = None
        self._root = ""
        self._credentials_accepted = False

    def size(self, name: str) -> int | None:
        """A file's size, or None if it does not exist."""

        def ask(_: Tick) -> int | None:
            try:
                return int(self._files.size(self._path(name)))
            except (FileNotFoundError, PermissionError) as error:
                self._raise_unless_absent(name, error)
                return None

        return self._call(ask, "read")

    def read(self, name: str, take: Callable[[bytes], object], limit: int) -> bool:
        """Read a file, and return whether it exists. Stops soon after `limit` bytes."""

        def download(tick: Tick) -> bool:
            # Many web servers serve no ranges, and a block size of 0 asks for none.
            block = 0 if "http" in self._protocols else _BLOCK_BYTES
            try:
                with self._files.open(self._path(name), "rb", block_size=block, cache_type="none") as stream:
                    left = limit
                    while left >= 0 and (chunk := stream.read(min(_BLOCK_BYTES, left + 1))):
                        tick()
                        take(chunk)
                        left -= len(chunk)
            except (FileNotFoundError, PermissionError) as error:
                self._raise_unless_absent(name, error)
                return False
            return True

        return self._call(download, "read")

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        def upload(tick: Tick) -> None:
            path = self._path(name)
            # An object store shows only whole files. A folder needs a rename for that.
            partial = f"{path}.{os.urandom(8).hex()}.partial" if "file" in self._protocols else path
            stream = self._create(partial)
            try:
                for chunk in chunks:
                    stream.write(chunk)
                    tick()
                stream.close()
                if partial != path:
                    self._files.mv(partial, path)
            except BaseException:
                self._discard(stream, partial)
                raise

        self._call(upload, "written")

    def connect(self) -> None:
        with self._connecting:
            if self._files is not None:
                return
            try:
                import fsspec

                fsspec.get_filesystem_class(fsspec.core.split_protocol(self._address.url)[0] or "file")
            except ImportError:
                raise Unavailable(_missing_library(self._address.url)) from None
            except ValueError:
                raise Unavailable("has a kind of URL that fsspec does not know") from None
            self._files, self._root = self._watched(lambda _: self._open_root(fsspec), "reached")

    def _open_root(self, fsspec: Any) -> tuple[Any, str]:
        files, root = fsspec.core.url_to_fs(self._address.url)
        if self._address.read_only and "file" in _protocols(files):
            files.info(root)  # A folder that is not mounted would look like an empty cache.
        return files, root

    @property
    def _protocols(self) -> tuple[str, ...]:
        return _protocols(self._files)

    def _path(self, name: str) -> str:
        root, mark, query = self._root.partition("?") if "http" in self._protocols else (self._root, "", "")
        return f"{root.rstrip('/')}/{name}{mark}{query}"

    def _raise_unless_absent(self, name: str, error: OSError) -> None:
        """Raise unless the error means that the file is missing.

        S3 answers 403 for a missing key to anyone who may not list the bucket.
        """
        cause = error.__cause__
        if isinstance(error, PermissionError):
            if "s3" not in self._protocols:
                raise error
            self._require_valid_credentials(name)
        elif isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause  # fsspec reports every failure of a web server as a missing file.
        elif cause and (status := getattr(cause, "status", 404)) != 404:
            public_bucket = "x-amz-request-id" in (getattr(cause, "headers", None) or ())
            if status != 403 or not public_bucket or self._address.holds_secrets:
                raise cause

    def _require_valid_credentials(self, name: str) -> None:
        """Raise if a 403 was caused by bad credentials.

        Only the reply to a GET has a body with the error's code.
        """
        if not self._credentials_accepted:
            try:
                self._files.cat_file(self._path(name), 0, 1)
            except OSError as error:
                if _s3_code(error) not in ("AccessDenied", "NoSuchKey"):
                    raise
            self._credentials_accepted = True

    def _create(self, path: str) -> Any:
        try:
            return self._files.open(path, "wb", block_size=_BLOCK_BYTES)
        except FileNotFoundError:  # Only where folders are real. On S3, makedirs would create a bucket.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            return self._files.open(path, "wb", block_size=_BLOCK_BYTES)

    def _discard(self, stream: Any, path: str) -> None:
        with suppress(Exception):
            if "file" in self._protocols:
                self._files.rm_file(path)
                stream.close()
            else:
                stream.closed = True  # Or else its destructor would publish what it has.
                stream.discard()

    def _call(self, work: Callable[[Tick], T], verb: str) -> T:
        self.connect()
        with self._transfers:
            return self._watched(work, verb)

    def _watched(self, work: Callable[[Tick], T], verb: str) -> T:
        """Run a call with a deadline.

        It runs in a daemon thread, since a stuck mount or socket cannot be interrupted.
        """
        outcome: Future[T] = Future()
        deadline = time.monotonic() + self.timeout_s
        abandoned = False

        def tick() -> None:
            nonlocal deadline
            if abandoned or self.stopped:
                raise TimeoutError
            deadline = time.monotonic() + self.timeout_s

        def attempt() -> None:
            try:
                outcome.set_result(work(tick))
            except HtpflowError as error:  # Our own side failed, as on a full disk.
                outcome.set_exception(error)
            except Exception as error:
                outcome.set_exception(Unavailable(f"cannot be {verb} ({_kind(error)})"))

        if not self.stopped:
            threading.Thread(target=attempt, daemon=True).start()
        while not self.stopped:
            if wait([outcome], _POLL_S).done:
                return outcome.result()
            if abandoned := time.monotonic() > deadline:
                raise Unavailable(f"did not answer within {self.timeout_s:g} s (HTPFLOW_REMOTE_TIMEOUT)")
        raise ToolError("the run was stopped.")


def _protocols(files: Any) -> tuple[str, ...]:
    return (files.protocol,) if isinstance(files.protocol, str) else tuple(files.protocol)


def _s3_code(error: BaseException) -> object:
    """S3's code for an error, such as "AccessDenied" or "ExpiredToken"."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def _kind(error: Exception) -> str:
    if re.fullmatch(r"[A-Z][A-Za-z]+", code := str(_s3_code(error) or "")):
        return code
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP {status}"
    if isinstance(error, OSError) and isinstance(error.errno, int) and error.errno > 0:
        return os.strerror(error.errno)
    return type(error).__name__


def _missing_library(url: str) -> str:
    scheme = url.partition("://")[0] if "://" in url else "file"
    if extra := {"file": "remote", "s3": "s3", "s3a": "s3"}.get(scheme):
        return f"needs `pip install 'htpflow[{extra}]'`"
    return f"needs `pip install 'htpflow[remote]'` and fsspec's package for {scheme}://"
