"""Checks of the files that samples come from. Each appears only when it has something to say."""

from collections.abc import Iterator, Sequence

from htpflow.accuracy.evidence import Accuracy, Samples
from htpflow.checks import Check, warned
from htpflow.text import counted, listing


def unread_files(paths: Sequence[str]) -> Iterator[Check]:
    if paths:
        message = (
            f"Left out: {counted(len(paths), 'file')} of no known kind ({listing(paths, 3)}). Convert them "
            "if they are samples, or else choose the samples with a glob."
        )
        yield warned("unread-files", message)


def unused_keys(section: str, keys: Sequence[str]) -> Iterator[Check]:
    if keys:
        message = (
            f"Ignored under {section}: {listing(keys, len(keys))}. Only images take these settings, so "
            "remove them. Arrays reach the model as they are, and an .npz keeps classes in an array `labels`."
        )
        yield warned("image-settings", message)


def class_count(samples: Samples, accuracy: Accuracy | None) -> Iterator[Check]:
    """Warn of labels that cannot be the model's.

    A class missing from an ordered list shifts all those after it.
    """
    if not (accuracy and accuracy["output"]):
        return
    scores, count = f"{accuracy['output']} has {accuracy['classes']:,} scores", samples.get("class_count")
    largest = max(label or 0 for label in samples["labels"])
    if count not in (None, accuracy["classes"]):
        message = (
            f"{count:,} classes were numbered by their order, but {scores}, so top-1 may be wrong. Give "
            "verify.inputs a `classes` file with a line for each score, or `labels` with indices."
        )
        yield warned("class-count", message)
    elif largest >= accuracy["classes"]:
        yield warned("class-count", f"An image has class {largest}, but {scores}. Number the classes from 0.")
