"""Write a spec that builds a model, with a comment on each choice.

It finds the data beside the model, takes dims from it, picks a precision, and leaves to the CPU what HTP
cannot run. The stages that it tries stay in the store, for `run`.
"""

import argparse
import io
import re
import shlex
import sys
from pathlib import Path

from htpflow.data.layout import split_glob
from htpflow.errors import HtpflowError, InputError
from htpflow.report.summary import findings
from htpflow.runs.workspace import Workspace
from htpflow.spec.load import DOIT_COMMANDS
from htpflow.spec.socs import find_soc
from htpflow.text import printable

_DEFAULT_TARGET = "SM8650"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="SPEC", help="default: <model>.yaml, in this folder"
    )
    parser.add_argument("-t", "--target", action="append", metavar="SOC", help=f"default: {_DEFAULT_TARGET}")
    parser.add_argument(
        "--calibration", type=Path, metavar="DATA", help="default: samples beside the model, such as calib*"
    )
    parser.add_argument(
        "--verify", type=Path, metavar="DATA", help="default: samples beside the model, such as verify*"
    )
    parser.add_argument(
        "--encodings", type=Path, metavar="FILE", help="default: <model>.encodings, if it exists"
    )


def run(args: argparse.Namespace) -> int:
    from htpflow.model.outline import read_signature
    from htpflow.runs.starter.choices import Chooser
    from htpflow.runs.starter.draft import Draft, relative
    from htpflow.runs.starter.samples import CALIBRATION_NAMES, VERIFY_NAMES, candidates

    model: Path = args.model
    _require_files(args)
    spec = _new_spec(model, args.output)
    targets = list(dict.fromkeys(map(find_soc, args.target or [_DEFAULT_TARGET])))
    signature = read_signature(model, str(model))
    encodings = args.encodings or next(filter(Path.is_file, [model.with_suffix(".encodings")]), None)
    file = relative(encodings, spec) if encodings else None
    spec.parent.mkdir(parents=True, exist_ok=True)

    with Workspace(stream=io.StringIO()) as workspace:
        chooser = Chooser(
            workspace, Draft(spec, relative(model, spec), signature.inputs, targets, file=file), _say
        )
        chooser.take_samples(
            args.calibration or candidates(model, CALIBRATION_NAMES),
            args.verify or candidates(model, VERIFY_NAMES),
        )
        _say(f"Preparing {model}")
        try:
            if signature.quantized or file:
                chooser.keep_given_encodings(calibrates=bool(args.calibration or not signature.quantized))
            else:
                chooser.choose_precision()
            obstacles = findings(chooser.failures)
        except HtpflowError as error:  # The spec is still the place to start from.
            obstacles = printable(f"error: {error}")

    spec.write_text(chooser.draft.text(), encoding="utf-8")
    print(
        printable(f"Wrote {spec}.{' Set the sizes under model.dims.' if chooser.draft.guessed_dims else ''}")
    )
    for note in chooser.notes:
        print(printable(note))
    if obstacles:
        print(f"It does not build yet:\n{obstacles}")
    else:
        print(printable(f"Build it with: htpflow run {shlex.quote(str(spec))}"))
    return 0


def _require_files(args: argparse.Namespace) -> None:
    data = (path for path in (args.calibration, args.verify) if path and not split_glob(path.as_posix())[1])
    for path in filter(None, (args.model, *data, args.encodings)):
        if not path.exists() or (path is args.model and path.is_dir()):
            raise InputError(f"{path} is not a file.")


def _new_spec(model: Path, output: Path | None) -> Path:
    stem = re.sub(r"[:@=*]|^[-.]", "_", model.stem)
    spec = output or Path(f"{stem}_model.yaml" if stem in DOIT_COMMANDS else f"{stem}.yaml")
    if spec.exists():
        raise InputError(f"{spec} exists already. Name another with --output.")
    return spec


def _say(step: str) -> None:
    print(printable(f"{step}..."), file=sys.stderr, flush=True)
