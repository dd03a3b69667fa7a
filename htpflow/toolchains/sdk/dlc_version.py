"""Which QNN release wrote a DLC."""

import re
from pathlib import Path

from htpflow.toolchains.container import members, read_member


def dlc_version(path: Path) -> str:
    """Empty where its metadata does not say."""
    records = (read_member(path, member) for name, member in members(path).items() if "metadata" in name)
    matches = (re.search(rb'"converterVersion": *"([\w.]+)', record) for record in records)
    return next((match[1].decode() for match in matches if match), "")
