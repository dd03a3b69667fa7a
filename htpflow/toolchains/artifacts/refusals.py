"""From the HTP compiler's log to the node that it refused, and why."""

import re
from collections.abc import Callable

from htpflow.errors import ToolError
from htpflow.spec.target import Soc
from htpflow.text import byte_size
from htpflow.toolchains.evidence import Refusal

_REFUSED_OP = re.compile(r"Failed to validate op (.+) with error")
_GENERATED_BY = re.compile(r'<E> "(.+)" generated:')
_NEEDS_ARCH = re.compile(r"has incorrect Value (\d\d), expected >= (\d\d)\.")
_NEEDS_VTCM = re.compile(r"(?:named|op) \"?(q::[^\s\"]+).*?[Rr]equires (0x[0-9a-f]+|\d+) bytes")
_NO_KERNEL = re.compile(r"(?:could not create op|no properties registered for):? (q::\S+)")
_ERROR = re.compile(r"(?:<E>|ERROR:)\s*(.+)")
_OUT_OF_MEMORY = re.compile(r"bad_alloc|Cannot allocate memory|No space left")
# Every compile logs this.
HARMLESS = "unexpected GraphHtpSettings option"


def compiler_refusal(log: str, soc: Soc, vtcm_mb: int, node_of: Callable[[str], str]) -> Refusal:
    """Parse the log into a Refusal.

    `node_of` gives the user's node for the name of a QNN op. The reason ends with the remedy.
    """
    if shortage := _OUT_OF_MEMORY.search(log):
        raise ToolError(f"The compiler ran out of memory or disk ({shortage[0]}). Free some, or set `split`.")
    # Ops that only share an input with the failed one are listed before it.
    blamed = _REFUSED_OP.findall(log) or _GENERATED_BY.findall(log)[-1:]
    node = node_of(blamed[0]) if blamed else None
    return {"node": node or None, "reason": _reason(log, soc, vtcm_mb)}


def _reason(log: str, soc: Soc, vtcm_mb: int) -> str:
    if arch := _NEEDS_ARCH.search(log):
        return (
            f"at this precision it needs v{arch[2]} or newer, and {soc.name} is v{soc.arch}. "
            "Give its weights 8 bits under encodings.overrides, or drop this target"
        )
    if "doesn't support FP16" in log:
        return f"it runs in fp16, which {soc.name} lacks. Quantize its tensors, or drop this target"
    if vtcm := _NEEDS_VTCM.search(log):
        more = f"Raise vtcm_mb (up to {soc.vtcm_mb}), or make" if vtcm_mb < soc.vtcm_mb else "Make"
        sizes = f"{byte_size(int(vtcm[2], 0))} of VTCM at once, and {byte_size(vtcm_mb << 20)} is available"
        if "InputSlice" in vtcm[1]:
            return (
                f"reading an input needs {sizes}. {more} that input smaller or 8-bit. "
                "A reflect or edge Pad reads its input whole: pad with a constant, or on the host"
            )
        return f"{vtcm[1]} needs {sizes}. {more} its tensors smaller or 8-bit"
    if kernel := _NO_KERNEL.search(log):
        return (
            f"{kernel[1]} has no kernel for these types and shapes. Try another precision, or replace the op"
        )
    errors = [error.strip().rstrip(".") for error in _ERROR.findall(log) if HARMLESS not in error]
    said = "; ".join(list(dict.fromkeys(errors))[:2]) or "the compiler gave no cause"
    return f"{said}. Try another precision or target; the log has the rest"
