"""What is usual at each precision, so that a message can say whether its figure is cause for concern.

The ranges are those of the builds in docs/accuracy.md. Every run imports this module, so it is light.
"""

from typing import NamedTuple


class Usual(NamedTuple):
    """Typical figures for a trained model: the SQNR against float, and the most LSB from the oracle."""

    low_db: int
    high_db: int
    most_lsb: int | None


USUAL = {
    "w4a8": Usual(4, 20, 64),
    "w4a16": Usual(4, 20, 1300),
    "w8a8": Usual(15, 35, 64),
    "w8a16": Usual(17, 48, 1300),
    "fp16": Usual(45, 70, None),
    # A model that came quantized is its own reference, so only the kernels' rounding counts.
    "qdq": Usual(25, 50, None),
}
# Each bit gives 6 dB. A tensor keeps this much less of its own values, since few of them fill the range.
_HEADROOM_DB = (30, 4)


def decibels(db: float, precision: str) -> str:
    """An output's SQNR, such as "27.4 dB (usual for w8a8: 15 to 35)"."""
    usual = USUAL.get(precision)
    name = "a QDQ model against itself" if precision == "qdq" else precision
    return _told(db, usual.low_db, usual.high_db, name) if usual else f"{db:.1f} dB"


def tensor_decibels(db: float, bits: int | None) -> str:
    """What an encoding keeps of its own tensor. No `bits` means fp16, which has 11 at any size."""
    low, high = (max(6 * bits - each, 0) for each in _HEADROOM_DB) if bits else (60, 80)
    return _told(db, low, high, f"{bits} bits" if bits else "fp16")


def steps(lsb: int, precision: str) -> str:
    """A distance from the oracle, such as "3 LSB (usual for w8a8: up to 64)"."""
    if not (usual := USUAL.get(precision)) or usual.most_lsb is None:
        return f"{lsb:,} LSB"
    if lsb <= usual.most_lsb:
        return f"{lsb:,} LSB (usual for {precision}: up to {usual.most_lsb:,})"
    return f"{lsb:,} LSB (high for {precision}, where up to {usual.most_lsb:,} is usual)"


def _told(db: float, low: int, high: int, name: str) -> str:
    if low <= db <= high:
        return f"{db:.1f} dB (usual for {name}: {low} to {high})"
    return f"{db:.1f} dB ({'low' if db < low else 'high'} for {name}, where {low} to {high} is usual)"
