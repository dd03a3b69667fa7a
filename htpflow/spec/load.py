"""From spec files to Pipelines. No model is opened here."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from htpflow.engine.digests import digest_bytes
from htpflow.errors import InputError, SpecError, did_you_mean
from htpflow.spec.hardware import read_bundle, read_profiles, read_targets, read_verify
from htpflow.spec.matrix import variants
from htpflow.spec.model import read_command, read_encodings, read_graphs, read_model, read_split
from htpflow.spec.pipeline import Devices, Gates, IoOptions, ModelSource, Pipeline, Remote, Sdk
from htpflow.spec.schemas import schema_path
from htpflow.spec.section import Section

MAX_BYTES = 16_000_000
SUFFIXES = (".yaml", ".yml")
DOIT_COMMANDS = frozenset(
    [
        "clean",
        "dumpdb",
        "forget",
        "help",
        "ignore",
        "info",
        "list",
        "reset-dep",
        "run",
        "strace",
        "tabcompletion",
    ]
)

Remember = Callable[[Any, Callable[[], Any]], Any]


def load_specs(paths: Iterable[Path], remember: Remember = lambda _, compute: compute()) -> list[Pipeline]:
    """Every variant of each spec, or of the specs in a folder.

    Args:
        remember: A cache for validated specs, which spares an idle run the YAML and schema libraries.
    """
    by_stem: dict[str, Path] = {}
    for path in spec_files(paths):
        first = by_stem.setdefault(path.stem.casefold(), path)
        if not first.samefile(path):
            raise SpecError.at(
                f"{path}:1", f"{first} is called {path.stem} too, and each needs its own folder. Rename one."
            )
    return [pipeline for path in by_stem.values() for pipeline in _load(path, remember)]


def spec_files(paths: Iterable[Path]) -> list[Path]:
    return [spec for path in paths for spec in _specs_at(path)]


def _specs_at(path: Path) -> list[Path]:
    if path.is_dir():
        found = [each for each in sorted(path.iterdir()) if each.suffix in SUFFIXES and each.name[0] != "."]
        if not found:
            raise InputError(f"{path} holds no .yaml spec. `htpflow init MODEL` writes one.")
        return found
    if not path.is_file():
        neighbours = (each.name for each in path.parent.glob("*") if each.suffix in SUFFIXES)
        raise InputError(f"{path} does not exist.{did_you_mean(path.name, neighbours)}")
    return [path]


def _load(path: Path, remember: Remember) -> list[Pipeline]:
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} is a model, not a spec. `htpflow init {path}` writes a spec for it.")
    if path.stem in DOIT_COMMANDS:
        raise SpecError.at(
            f"{path}:1", f"{path.stem} is a doit command, so it cannot name a pipeline. Rename the file."
        )
    if re.search(r"[:@=*]|^[-.]", path.stem):
        raise SpecError.at(
            f"{path}:1",
            "a pipeline's name cannot hold : @ = or *, or start with - or a dot. Rename the file.",
        )
    if path.stat().st_size > MAX_BYTES:
        raise SpecError.at(
            f"{path}:1", f"a spec is at most {MAX_BYTES // 10**6} MB. Keep encodings in encodings.file."
        )
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None

    def validate() -> Any:
        from htpflow.spec.validation import read_document

        return read_document(data, str(path))

    document, lines = remember(
        ["spec", digest_bytes(data), digest_bytes(schema_path("spec").read_bytes())], validate
    )
    return [_pipeline(spec, variant) for variant, spec in variants(Section(document, path, lines))]


def _pipeline(spec: Section, variant: str) -> Pipeline:
    _require_subject(spec)
    targets = read_targets(spec)
    bundle = None if spec["command"] else read_bundle(spec, targets)
    remote = spec["remote"].expanded("url")
    return Pipeline(
        spec=spec.file,
        variant=variant,
        by_default=spec.get("default", True),
        toolchain=spec.get("toolchain", "embedded"),
        sdk=Sdk(**spec.get("sdk", {})),
        model=read_model(spec["model"]) if spec["model"] else ModelSource(),
        command=read_command(spec["command"]) if spec["command"] else None,
        graphs=read_graphs(spec),
        split=read_split(spec["split"]),
        encodings=read_encodings(spec["encodings"]),
        io=IoOptions(**spec.get("io", {})),
        targets=targets,
        bundle=bundle,
        verify=read_verify(spec["verify"], targets),
        profiles=read_profiles(spec, targets, bundle),
        gates=_gates(spec["gates"]),
        devices=Devices(spec["devices"]["servers"].names(), **spec["devices"].given("folder")),
        genai=spec.get("genai"),
        remote=Remote(**remote.value) if remote else None,
        lines=spec.lines,
    )


def _require_subject(spec: Section) -> None:
    if spec["command"]:
        if others := spec.given("model", "encodings", "graphs", "split", "verify", "matrix"):
            key = next(iter(others))
            raise spec[key].error(
                f"a spec with `command` builds no model, so it has no {key}. Remove one of them."
            )
        if not (spec["targets"] or spec["profile"]):
            raise spec["command"].error("name the device's SoC, as in `targets: [SM8650]`.")
    elif not spec["model"]:
        raise spec.error("the spec needs `model`, as in `model: {path: model.onnx}`.")
    elif not spec["targets"]:
        raise spec.error("the spec needs `targets`, as in `targets: [SM8650]`.")


def _gates(section: Section) -> Gates:
    kernels = {node: section["kernels"][node].names() for node in sorted(section.get("kernels", ()))}
    return Gates(
        **(section.value or {}) | {"kernels": kernels, "allow_float": section["allow_float"].names()}
    )
