"""The structures of the public QNN C API, core version 2.40, on x86-64. Only fields in use are named."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any

CORE_VERSION = (2, 40)
SYSTEM_VERSION = (1, 15)

GRAPH_INPUT, GRAPH_OUTPUT = 0, 1
Version = c_uint32 * 3


class BackendProvider(Structure):
    """A backend's function table.

    It is passed by value, so a release with more or fewer functions would crash.
    """

    _fields_ = (
        ("backend_id", c_uint32),
        ("name", c_char_p),
        ("version", Version),
        ("backend_version", Version),
        ("functions", c_void_p * 75),
    )


class SystemProvider(Structure):
    _fields_ = (("id", c_uint32), ("name", c_char_p), ("version", Version), ("functions", c_void_p * 27))


class Tensor(Structure):
    _fields_ = (
        ("version", c_uint64),
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("data_format", c_uint32),
        ("dtype", c_uint32),
        ("_padding", c_uint32),
        ("encoding_definition", c_uint32),
        ("encoding_kind", c_uint32),
        ("scale", c_float),
        ("offset", c_int32),
        ("_other_encodings", c_uint64 * 3),
        ("rank", c_uint32),
        ("dims", POINTER(c_uint32)),
        ("memory_kind", c_uint32),
        ("data", c_void_p),
        ("data_bytes", c_uint32),
        ("_version_2", c_uint64 * 3),
    )


class OpConfig(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("type", c_char_p),
        ("_operands", c_uint64 * 6),
    )


class GraphOptions(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("spill_fill_bytes", c_uint64),
        ("vtcm_bytes", c_uint32),
        ("optimization", c_uint32),
        ("dlbc", c_uint8),
        ("hvx_threads", c_uint64),
    )


class GraphInfo(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(Tensor)),
        ("output_count", c_uint32),
        ("outputs", POINTER(Tensor)),
        ("_updatable_tensors", c_uint64 * 2),
        ("options_bytes", c_uint32),
        ("options", POINTER(GraphOptions)),
        ("_op_range", c_uint32 * 2),
    )


class BinaryInfo(Structure):
    """A context binary's metadata, version 3."""

    _fields_ = (
        ("version", c_uint32),
        ("_backend", c_uint32 * 3),
        ("build", c_char_p),
        ("_versions_and_tensors", c_uint64 * 9),
        ("graph_count", c_uint32),
        ("graphs", POINTER(GraphInfo)),
        ("_platform", c_uint64 * 2),
        ("version_and_arch", POINTER(c_uint32)),
        ("soc_id", c_uint32),
    )


class Event(Structure):
    _fields_ = (("type", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


class ExtendedEvent(Structure):
    _fields_ = (
        ("version", c_uint64),
        ("type", c_uint32),
        ("unit", c_uint32),
        ("data", c_void_p),
        ("data_bytes", c_uint64),
        ("_rest", c_uint64 * 3),
    )


_kept: list[object] = []


def keep(value: Any) -> Any:
    """Keep an object alive until the process ends, since the libraries hold on to its pointer."""
    _kept.append(value)
    return value


def option(number: int, layout: str, *values: object) -> Any:
    """One entry of a configuration: its number, then a union that starts with `values`."""
    return keep(ctypes.create_string_buffer(struct.pack(f"<I4x{layout}", number, *values), 128))


def option_list(options: Sequence[Any]) -> Any:
    addresses = [ctypes.addressof(entry) for entry in options]
    return keep((c_void_p * (len(addresses) + 1))(*addresses)) if addresses else None


def htp_options(options: Sequence[Any]) -> Any:
    """A backend's own options, each wrapped as the generic option 0."""
    return option_list([option(0, "Q", ctypes.addressof(entry)) for entry in options])
