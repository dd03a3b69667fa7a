"""A graph as the HTP compiler left it, whichever of its files told us."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from htpflow.toolchains.dtypes import item_bytes

CONSTANT = "$Const"
SPILL = "@Spill"
FILL = "@Fill"


class Traffic(NamedTuple):
    dram_read_bytes: int = 0
    dram_write_bytes: int = 0
    vtcm_read_bytes: int = 0
    vtcm_write_bytes: int = 0


class LoweredOp(NamedTuple):
    """`dtype` ("QUInt8", "Float16") and `dims` are of its first output. `inputs` are ops' ids."""

    kernel: str
    node: str
    inputs: tuple[int, ...] = ()
    dtype: str | None = None
    dims: tuple[int, ...] = ()
    traffic: Traffic = Traffic()

    @property
    def size_bytes(self) -> int:
        return math.prod(self.dims) * item_bytes(self.dtype) if self.dtype else 0

    @property
    def is_float(self) -> bool:
        return "Float" in (self.dtype or "")


@dataclass(frozen=True)
class LoweredGraph:
    """`ops` is by id, with constants, spills and fills. `before` has the ops as they were before lowering."""

    ops: Mapping[int, LoweredOp]
    before: Sequence[LoweredOp]
