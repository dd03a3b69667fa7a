"""Recognises attention mask constants, such as -3.4e38, which exporters use for minus infinity."""

# Exporters mask with -1e4, -65504, -1e9 or the lowest float.
MASK_MAGNITUDE = 9_000
# A mask is also this many times the size of the values beside it.
MASK_RATIO = 50
# Softmax gives a score this low no weight, and 16 bits still resolve the scores beside it.
MASKED = -100.0


def is_masked(low: float, high: float) -> bool:
    """Whether a range is set by an attention mask's constant, such as -3.4e38."""
    return -low >= MASK_MAGNITUDE and -low > MASK_RATIO * high
