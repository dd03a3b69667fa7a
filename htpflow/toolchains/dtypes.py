"""QNN's data types, by numpy's names."""

import re

_KINDS = {0: "int", 1: "uint", 2: "float", 3: "int", 4: "uint"}
_NAMED_KINDS = {"INT": "int", "UINT": "uint", "FLOAT": "float", "SFIXED_POINT": "int", "UFIXED_POINT": "uint"}


def dtype_of_code(code: int) -> str:
    """The high byte is the kind. The low byte's hex digits, read as decimal, are the width."""
    kind = code >> 8
    if kind == 5:
        return "bool"
    return f"{_KINDS[kind]}{code & 0xFF:x}" if kind in _KINDS else hex(code)


def dtype_of_name(name: str) -> str:
    """From an enumerator, such as QNN_DATATYPE_UFIXED_POINT_8."""
    kind, _, bits = name.removeprefix("QNN_DATATYPE_").rpartition("_")
    return f"{_NAMED_KINDS[kind]}{bits}" if kind in _NAMED_KINDS else kind.lower() or name


def item_bytes(dtype: str) -> int:
    """Also for the compiler's own names, such as QUInt16."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1
