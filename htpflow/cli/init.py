"""Write a starter spec for a model."""

import argparse
import json
import os
import re
import shlex
from pathlib import Path

from htpflow.errors import InputError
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
        "--calibration", type=Path, metavar="DATA", help="default: a calib*.npz beside the model"
    )
    parser.add_argument(
        "--encodings", type=Path, metavar="FILE", help="default: <model>.encodings, if it exists"
    )


def run(args: argparse.Namespace) -> int:
    from htpflow.model.outline import read_signature

    model: Path = args.model
    for path in filter(None, (model, args.calibration, args.encodings)):
        if not path.exists() or (path is model and path.is_dir()):
            raise InputError(f"{path} is not a file.")
    stem = re.sub(r"[:@=*]|^[-.]", "_", model.stem)
    spec: Path = args.output or Path(f"{stem}_model.yaml" if stem in DOIT_COMMANDS else f"{stem}.yaml")
    if spec.exists():
        raise InputError(f"{spec} exists already. Name another with --output.")
    targets = dict.fromkeys(find_soc(name).name for name in args.target or [_DEFAULT_TARGET])
    signature = read_signature(model, str(model))

    def relative(path: Path) -> str:
        return _quoted(Path(os.path.relpath(path, spec.parent)).as_posix())

    calibration = args.calibration or next(iter(sorted(model.parent.glob("calib*.npz"))), None)
    encodings = args.encodings or next(filter(Path.is_file, [model.with_suffix(".encodings")]), None)
    sources = {
        key: relative(path) for key, path in (("file", encodings), ("calibration", calibration)) if path
    }
    lines = [
        *(f"# Input {json.dumps(name)}: {form}" for name, form in signature.inputs.items()),
        "model:",
        f"  path: {relative(model)}",
        *(["  dims:  # HTP needs a fixed size for each"] if signature.free_dims else []),
        *(f"    {_quoted(name)}: 1" for name in signature.free_dims),
        *([] if signature.quantized and not args.calibration else _encodings(sources)),
        f"targets: [{', '.join(targets)}]  # two or more also give one FCB",
        "# profile: {route: hextimate, soc: SA8255}  # estimated cycles for each node",
    ]
    spec.parent.mkdir(parents=True, exist_ok=True)
    spec.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(printable(f"Wrote {spec}.{' Set the sizes under model.dims.' if signature.free_dims else ''}"))
    print(printable(f"Build it with: htpflow run {shlex.quote(str(spec))}"))
    return 0


def _encodings(sources: dict[str, str]) -> list[str]:
    if not sources:
        return [
            "encodings:",
            "  precision: fp16  # needs no data; w8a8 is smaller and faster, and needs calibration:",
            "  # calibration: calib.npz  # an array for each input, with samples along a new first axis",
        ]
    precision = [] if "file" in sources else ["  precision: w8a8  # or w8a16, w4a8, w4a16, fp16"]
    return ["encodings:", *precision, *(f"  {key}: {path}" for key, path in sources.items())]


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"([A-Za-z_]|\.\./)[\w./-]*", text) and text.lower() not in ("null", "true", "false")
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())
