"""Sums single uses of kernels into a profile's rows."""

from collections.abc import Iterable, Sequence
from typing import Any

from htpflow.profiles.profile import Op, sum_of

TRAFFIC = ("dram_read", "dram_write", "vtcm_read", "vtcm_write")


def merged(uses: Iterable[Op]) -> tuple[Op, ...]:
    """One row for each node and kernel, in the order of first use."""
    groups: dict[tuple[str | None, str | None], list[Op]] = {}
    for use in uses:
        groups.setdefault((use.node, use.kernel), []).append(use)
    return tuple(map(_row, groups.values()))


def traffic(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The traffic fields of an Op or a Total, from the vendor's names for them."""
    return {f"{name}_bytes": whole(record.get(prefix + name)) for name in TRAFFIC}


def total_traffic(ops: Sequence[Op]) -> dict[str, Any]:
    return {f"{name}_bytes": sum_of(getattr(op, f"{name}_bytes") for op in ops) for name in TRAFFIC}


def whole(value: Any) -> int | None:
    """Parse a counter. Raises ValueError or TypeError if the value is not one."""
    if value is None:
        return None
    number = value if isinstance(value, int) else round(float(value))
    if not 0 <= number < 2**64:
        raise ValueError(f"{value!r} is not a count")
    return number


def name_of(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def dims_text(dims: Iterable[int] | None) -> str | None:
    return "x".join(map(str, dims)) if dims else None


def _row(uses: list[Op]) -> Op:
    return Op(
        node=uses[0].node,
        kernel=uses[0].kernel,
        count=sum(use.count for use in uses),
        cycles=sum_of(use.cycles for use in uses),
        max_cycles=max((use.cycles for use in uses if use.cycles is not None), default=None),
        dims=_common(use.dims for use in uses),
        dtypes=_common(use.dtypes for use in uses),
        **total_traffic(uses),
    )


def _common(values: Iterable[str | None]) -> str | None:
    """The value that all uses share, or None. Tiles of one node may differ in shape."""
    distinct = set(values) - {None}
    return distinct.pop() if len(distinct) == 1 else None
