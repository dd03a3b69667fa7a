"""Seeded small graphs, each with its samples and its spec, for the differential test."""

from .cases import Case, make_case
from .operators import GENERATORS, NO_GENERATOR

__all__ = ["GENERATORS", "NO_GENERATOR", "Case", "make_case"]
