"""`python -m htpflow`."""

from htpflow.cli import program

raise SystemExit(program())
