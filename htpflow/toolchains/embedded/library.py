"""Loading a QNN library, and calling through its table of functions."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from htpflow.errors import ToolError
from htpflow.toolchains.embedded.abi import keep
from htpflow.toolchains.embedded.wheel import DISTRIBUTION, PINNED_VERSION, library_path

Handle = c_void_p
_LOG_ERRORS = 1
_Logger = CFUNCTYPE(None, c_char_p, c_uint32, c_uint64, c_void_p)


class QnnError(ToolError):
    """A call failed. `log` has what the libraries said since they were loaded."""

    def __init__(self, call: str, code: int) -> None:
        cause = f": {_logged[-1].strip()}" if _logged else ""
        super().__init__(f"QNN's {call} failed with error {code}{cause}")
        self.log = "\n".join(_logged)


class Call(NamedTuple):
    """A function in a provider's table. Each returns 0 on success."""

    name: str
    slot: int
    arguments: tuple[Any, ...]

    @property
    def prototype(self) -> Any:
        return CFUNCTYPE(c_uint64, *self.arguments)


class Library:
    def __init__(self, file: str, entry: str, provider_type: Any, version: tuple[int, int]) -> None:
        try:
            list_providers = ctypes.CDLL(str(library_path(file)))[entry]
        except (OSError, AttributeError) as error:
            raise ToolError(f"{file} does not load: {error}. Reinstall {DISTRIBUTION}.") from error
        providers, count = POINTER(POINTER(provider_type))(), c_uint32()
        if list_providers(byref(providers), byref(count)) or not count.value:
            raise ToolError(f"{file} offers no QNN interface. Reinstall {DISTRIBUTION}.")
        self.provider = providers[0].contents
        if (found := tuple(self.provider.version[:2])) != version:
            raise ToolError(
                f"{file} has QNN API {found[0]}.{found[1]}, and htpflow needs {version[0]}.{version[1]}. "
                f"Run `pip install {DISTRIBUTION}=={PINNED_VERSION}`."
            )

    def function(self, call: Call) -> Callable[..., int]:
        return call.prototype(self.provider.functions[call.slot])  # type: ignore[no-any-return]

    def call(self, call: Call, *arguments: object) -> None:
        if status := self.function(call)(*arguments):
            raise QnnError(call.name, status & 0xFFFF)

    def create(self, call: Call, *arguments: object) -> Handle:
        """Make a call whose last argument receives a handle, and return that handle."""
        handle = Handle()
        self.call(call, *arguments, byref(handle))
        return handle

    def binary_of(self, handle: Handle, get_size: Call, get_binary: Call) -> Any:
        size, written = c_uint64(), c_uint64()
        self.call(get_size, handle, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self.call(get_binary, handle, buffer, size, byref(written))
        return (ctypes.c_char * written.value).from_buffer(buffer)

    def create_log(self, call: Call) -> Handle:
        return self.create(call, ctypes.cast(_log, c_void_p), _LOG_ERRORS)

    def provider_with(self, replacements: dict[Call, Callable[..., int]]) -> Any:
        """A copy of the table in which Python functions answer some calls."""
        provider = type(self.provider).from_buffer_copy(self.provider)
        for call, function in replacements.items():
            provider.functions[call.slot] = ctypes.cast(keep(call.prototype(function)), c_void_p)
        return provider


def zero_new_memory() -> None:
    """Make malloc zero new memory.

    The compiler copies uninitialised memory into artifacts with 4-bit weights.
    """
    m_perturb = -6  # glibc fills what it hands out with the complement of this option's value.
    ctypes.CDLL(None).mallopt(m_perturb, 0xFF)


_logged: list[str] = []


@_Logger  # type: ignore[untyped-decorator]
def _log(template: bytes, _level: int, _time: int, arguments: int) -> None:
    text = ctypes.create_string_buffer(4096)
    ctypes.CDLL(None).vsnprintf(text, ctypes.c_size_t(len(text)), template, c_void_p(arguments))
    _logged.append(text.value.decode(errors="replace").rstrip())
    print(_logged[-1], file=sys.stderr)
