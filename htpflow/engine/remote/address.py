"""Where a shared cache is, and what to call it without giving away a password."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.settings import flag_from_environment

VARIABLE = "HTPFLOW_REMOTE"
_URL = re.compile(r"(?P<scheme>[\w+.:-]+://)(?P<rest>.*)", re.DOTALL)


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    read_only: bool = False

    @classmethod
    def of(cls, url: str, folder: Path, *, read_only: bool = False) -> "Address":
        """Parse a location.

        A relative path starts at `folder`. HTPFLOW_REMOTE_READ_ONLY can only forbid writing.
        """
        place = url if _URL.fullmatch(url) else os.path.realpath(folder / Path(url).expanduser())
        return cls(place, flag_from_environment("HTPFLOW_REMOTE_READ_ONLY") or read_only)

    @classmethod
    def in_force(cls, stated: "Address | None" = None) -> "Address | None":
        """The cache to use. HTPFLOW_REMOTE overrides the spec's, and "none" switches sharing off."""
        if not (url := os.environ.get(VARIABLE, "").strip()):
            return stated
        return None if url.lower() == "none" else cls.of(url, Path())

    def __str__(self) -> str:
        """The URL without its user, password and query."""
        if not (match := _URL.fullmatch(self.url)):
            return self.url
        secret, _, place = match["rest"].rpartition("@")
        # Text after a "?" may be part of a password, so it is never shown.
        return match["scheme"] + ("..." if re.search("[?#]", secret) else re.split("[?#]", place)[0])

    @property
    def holds_secrets(self) -> bool:
        return str(self) != self.url
