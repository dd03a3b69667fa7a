"""The Action that scores the float model and the compiled one by verify.metric."""

import importlib.util
import inspect
import math
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from htpflow.accuracy.evidence import Scores
from htpflow.accuracy.whole_model import WholeRuns, stacked
from htpflow.errors import InputError, did_you_mean
from htpflow.model.tensors import Array

Arrays = Mapping[str, Array]

# What a metric can be given, in the order of its parameters, each with other names that people use for it.
_ARGUMENTS = {
    "outputs": ("output", "compiled", "quantized", "actual", "predictions", "preds", "pred", "y_pred"),
    "reference": ("references", "ref", "expected", "float_outputs", "y_true"),
    "inputs": ("input", "samples", "feeds"),
    "labels": ("label", "targets"),
}
_ROLES = {name: role for role, others in _ARGUMENTS.items() for name in (role, *others)}
_ADVICE = {
    FileNotFoundError: " List the files that it reads under verify.metric.inputs.",
    ModuleNotFoundError: " Install that in htpflow's Python, or put your own module beside the metric.",
}


def score(
    runs: Mapping[str, Any],
    inputs: Sequence[str],
    labels: list[int | None],
    file: str | None,
    function: str,
    top: int | None,
    label: str,
) -> Scores:
    """Action: score both models.

    It reads what `WholeRuns(**runs)` does, the user's files in given/, and labels.npy.
    """
    whole = WholeRuns(**runs)

    def outputs(source: str) -> dict[str, Array]:
        samples = [whole.outputs(source, number) for number in range(whole.count)]
        return {name: stacked([each[name] for each in samples]) for name in samples[0]}

    exact, compiled = outputs("float"), outputs("compiled")
    if file is None:
        measure = partial(top_agreement, top) if top else cosine
        return Scores(exact=measure(exact, exact), compiled=measure(compiled, exact), self_scored=True)
    given = {
        "reference": exact,
        "inputs": {name: stacked([whole.carried(n)[name] for n in range(whole.count)]) for name in inputs},
        "labels": _labels(labels),
    }
    shutil.copytree("given", "scratch/given", copy_function=shutil.copyfile)
    os.chdir("scratch/given")
    try:
        metric = _UserMetric(Path(file), function, label)
        before = metric({**given, "outputs": exact}, "the float model")
        after = metric({**given, "outputs": compiled}, "the compiled model")
    finally:
        os.chdir("../..")
    if math.isinf(after) and after != before:
        raise InputError(f"{label} gives {after} for the compiled model. Return a finite number.")
    return Scores(
        exact=before if math.isfinite(before) else None,
        compiled=float(np.nan_to_num(after)),
        self_scored="reference" in metric.roles and not {"labels", "inputs"} & set(metric.roles),
    )


def cosine(outputs: Arrays, reference: Arrays) -> float:
    """The cosine similarity of each sample's values, averaged over the samples, for the worst output."""
    means = []
    for actual, exact in _float_pairs(outputs, reference, "cosine"):
        counts = np.isfinite(exact)
        one, other = (
            np.where(counts, np.nan_to_num(each), 0).reshape(len(each), -1) for each in (actual, exact)
        )
        one, other = one.astype(np.float64), other.astype(np.float64)
        products, own, others = ((a * b).sum(1) for a, b in ((one, other), (one, one), (other, other)))
        norms = np.sqrt(own) * np.sqrt(others)
        # Two vectors of zeros are alike.
        means.append(
            np.divide(products, norms, out=(own == others).astype(np.float64), where=norms > 0).mean()
        )
    return round(float(min(means)), 9)


def top_agreement(top: int, outputs: Arrays, reference: Arrays) -> float:
    """How often the float model's best class is among the `top` best, in the first output of floats.

    Classes run along the last axis, or along the second where the output is an NCHW map.
    """
    actual, exact = _float_pairs(outputs, reference, f"top{top}")[0]
    axis = 2 if exact.ndim == 5 else -1
    if exact.ndim < 2 or exact.shape[axis] <= top:
        raise InputError(
            f"verify.metric: top{top} needs more than {top} classes, but the first output of floats has the "
            f"shape {list(exact.shape[1:])}. Use cosine, or a function of your own."
        )
    actual, best = np.moveaxis(actual, axis, -1), exact.argmax(axis)[..., None]
    chosen = np.take_along_axis(actual, best, -1)
    # Ties between quantized scores are broken as argmax does.
    ahead = (actual > chosen) | ((actual == chosen) & (np.arange(actual.shape[-1]) < best))
    return float(((ahead.sum(-1) < top) & ~np.isnan(chosen[..., 0])).mean())


def _float_pairs(outputs: Arrays, reference: Arrays, metric: str) -> list[tuple[Array, Array]]:
    pairs = [(outputs[name], each) for name, each in reference.items() if each.dtype.kind == "f"]
    if not pairs or any(actual.shape != exact.shape for actual, exact in pairs):
        raise InputError(
            f"verify.metric: {metric} needs outputs of floats with a fixed shape. Write a function of your "
            "own, and name it as FILE.py:FUNCTION."
        )
    return pairs


def _labels(of_images: Sequence[int | None]) -> Array | None:
    if Path("labels.npy").exists():
        return np.asarray(np.load("labels.npy"))
    return None if None in of_images else np.array(of_images)


class _UserMetric:
    """The user's function, called with those arguments that it names."""

    def __init__(self, file: Path, name: str, label: str) -> None:
        self._label = label
        sys.path.insert(0, str(file.parent.absolute()))
        sys.path.append(str(Path.cwd()))
        spec = importlib.util.spec_from_file_location("_user_metric", file.absolute())
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._reported("does not import"):
            spec.loader.exec_module(module)
        functions = {key: each for key, each in vars(module).items() if callable(each)}
        if name not in functions:
            raise InputError(f"{label}: the file has no function {name!r}.{did_you_mean(name, functions)}")
        self._function: Callable[..., Any] = functions[name]
        self._signature = inspect.signature(self._function)
        self._bound = self._bind()
        self.roles = [role for roles in self._bound.values() for role in roles]

    def __call__(self, given: Mapping[str, Any], subject: str) -> float:
        arguments = self._signature.bind_partial()
        arguments.apply_defaults()
        values = dict(arguments.arguments)
        for name, roles in self._bound.items():
            parameter, own = self._signature.parameters[name], {role: _copied(given[role]) for role in roles}
            if parameter.kind is parameter.VAR_POSITIONAL:
                values[name] = tuple(own.values())
            elif parameter.kind is parameter.VAR_KEYWORD:
                values[name] = own
            elif own[roles[0]] is not None:
                values[name] = own[roles[0]]
            elif parameter.default is parameter.empty:
                raise InputError(
                    f"{self._label} takes `{name}`, but the samples have no labels. Under verify.inputs, "
                    "give labelled images, or an .npz whose array `labels` has an entry for each sample."
                )
        arguments.arguments = values
        with self._reported(f"fails on {subject}"), np.errstate(divide="ignore"):
            result = self._function(*arguments.args, **arguments.kwargs)
        return self._number(result, subject)

    def _bind(self) -> dict[str, list[str]]:
        """The roles of each parameter. One of an unknown name takes the first role that no other has."""
        parameters = self._signature.parameters
        bound = {name: [_ROLES[name]] for name in parameters if name in _ROLES}
        free = [role for role in _ARGUMENTS if [role] not in bound.values()]
        for name, each in parameters.items():
            if each.kind is each.VAR_POSITIONAL:
                bound[name] = [role for role in free if role in ("outputs", "reference")]
            elif each.kind is each.VAR_KEYWORD:
                bound[name] = list(free)
            elif name not in bound and each.default is each.empty:
                if not free:
                    raise InputError(
                        f"{self._label} takes `{name}`, which htpflow cannot give. Give it a default."
                    )
                bound[name] = free[:1]
            free = [role for role in free if role not in bound.get(name, ())]
        if "outputs" in free:
            raise InputError(
                f"{self._label} takes no outputs. Define it as `def metric(outputs, reference)`."
            )
        return bound

    def _number(self, result: Any, subject: str) -> float:
        value = result.item() if math.prod(getattr(result, "shape", (0,))) == 1 else result
        if not isinstance(value, int | float):
            kind = (
                f"an array of shape {list(result.shape)}" if hasattr(result, "shape") else repr(result)[:60]
            )
            raise InputError(
                f"{self._label} returns {kind} for {subject}. Return one number: higher is better."
            )
        if math.isnan(value):
            raise InputError(f"{self._label} returns NaN for {subject}. Look for a division by zero in it.")
        return float(value)

    @contextmanager
    def _reported(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            paths = ((Path(each.filename), each.lineno) for each in traceback.extract_tb(error.__traceback__))
            own = [
                f", at line {line} of {path.name}" for path, line in paths if path.is_relative_to(Path.cwd())
            ]
            advice = _ADVICE.get(type(error), "")
            if isinstance(error, KeyError | AttributeError | TypeError) and "fails" in what:
                advice = " It gets dicts of arrays by tensor name, with the samples along the first axis."
            reason = f"{type(error).__name__}: {error}".rstrip(".: ")
            raise InputError(f"{self._label} {what}{''.join(own[-1:])}: {reason}.{advice}") from None


def _copied(value: Any) -> Any:
    """A deep copy, so that a metric that works in place does not change what its next call gets."""
    if isinstance(value, dict):
        return {name: each.copy() for name, each in value.items()}
    return None if value is None else value.copy()
