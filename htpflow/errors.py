"""The errors that reach users. Each carries one message that names the cause and the fix."""

from collections.abc import Iterable


class HtpflowError(Exception):
    """Something that a user can cause or mend, so it is shown without a traceback."""

    exit_code = 3


class InputError(HtpflowError):
    """A model, data file or argument cannot be used."""

    exit_code = 2


class SpecError(InputError):
    """The spec cannot be used. The message starts with its file and line."""


class ToolError(HtpflowError):
    """A tool, a device or the machine broke. Nothing is cached, so the next run tries again."""

    exit_code = 3


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    import difflib

    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    match = nearest(name, known)
    return f" Did you mean {match!r}?" if match else ""
