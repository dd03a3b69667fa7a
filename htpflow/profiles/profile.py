"""profile.json: the one shape for every route and every imported format."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Total:
    """`cycles` is elapsed. `work_cycles` is the sum over ops, which overlap. None: the source lacks it."""

    cycles: int | None = None
    work_cycles: int | None = None
    usec: float | None = None
    dram_read_bytes: int | None = None
    dram_write_bytes: int | None = None
    vtcm_read_bytes: int | None = None
    vtcm_write_bytes: int | None = None
    spill_bytes: int | None = None
    fill_bytes: int | None = None


@dataclass(frozen=True)
class Op:
    """Every use of one kernel by one of the user's nodes, summed."""

    node: str | None
    kernel: str | None
    count: int = 1
    cycles: int | None = None
    usec: float | None = None
    dims: str | None = None
    dtypes: str | None = None
    pmu: tuple[int, ...] | None = None
    dram_read_bytes: int | None = None
    dram_write_bytes: int | None = None
    vtcm_read_bytes: int | None = None
    vtcm_write_bytes: int | None = None


@dataclass(frozen=True)
class Profile:
    """`measured` is true only for figures from a device."""

    route: str
    soc: str | None
    measured: bool
    total: Total = field(default_factory=Total)
    ops: tuple[Op, ...] = ()
