"""The spec's model, graphs, split and encodings sections."""

import shlex

from htpflow.spec.pipeline import Command, Data, EncodingOptions, Graph, HubFile, ModelSource, Split
from htpflow.spec.section import Section

_IMAGE_KEYS = ("resize", "crop", "mean", "std", "channels")


def read_model(section: Section) -> ModelSource:
    section = section.expanded("path")
    if len(section.given("path", "hub", "script")) != 1:
        raise section.error("model needs exactly one of path, hub and script.")
    for keys, owner in ((("args", "inputs"), "script"), (("file", "revision"), "hub")):
        if (stray := next(iter(section.given(*keys)), None)) and not section[owner]:
            raise section[stray].error(f"model.{stray} goes with model.{owner}. Add that, or remove this.")
    if section["hub"] and not section["file"]:
        raise section["hub"].error("name the model's file in the repository, as in `file: onnx/model.onnx`.")
    return ModelSource(
        path=_file(section) if section["hub"] else _file(section["path"]) if section["path"] else None,
        script=section.get("script"),
        args=section["args"].names(),
        inputs=tuple(map(_file, section["inputs"].entries())),
        rewrites=section.get("rewrites", {}),
    )


def read_command(section: Section) -> Command:
    section = section.expanded("run")
    words = section.get("run")
    try:
        argv = tuple(shlex.split(words) if isinstance(words, str) else words)
    except ValueError as error:
        raise section.error(f"command cannot be split into words: {error}. Write it as a list.") from None
    if not argv:
        raise section.error("command is empty. Give the program and its arguments.")
    return Command(argv, **section.given("folder", "env"))


def read_graphs(spec: Section) -> tuple[Graph, ...]:
    dims = spec["model"].get("dims", {})
    calibration = _data(spec["encodings"]["calibration"])
    inputs = _data(spec["verify"]["inputs"], like=calibration)
    if not spec["graphs"]:
        return (Graph("", dims, calibration, inputs),)
    graphs = []
    for name in spec["graphs"].value:
        entry = spec["graphs"][name]
        own = _data(entry["calibration"]) or calibration
        graphs.append(
            Graph(name, dims | entry.get("dims", {}), own, _data(entry["inputs"], like=own) or inputs)
        )
        calibration = inputs = None  # Data has one graph's shapes.
    return tuple(graphs)


def read_split(section: Section) -> Split | None:
    if not (section := section.expanded("parts")):
        return None
    if len(section.value) != 1:
        raise section.error("split needs exactly one of parts and at.")
    cuts = tuple(cut.names() for cut in section["at"].entries())
    return Split(section.get("parts", len(cuts) + 1), cuts)


def read_encodings(section: Section) -> EncodingOptions:
    granularity = section.get("granularity", "lpbq" if section["block_size"] else "per_channel")
    if (granularity in ("per_block", "lpbq")) != bool(section["block_size"]):
        raise section["granularity"].error(
            "block_size goes with the granularities per_block and lpbq, and only those."
        )
    method = section.get("method", "percentile" if section["percentile"] else "minmax")
    if section["percentile"] and method != "percentile":
        raise section["percentile"].error(
            f"percentile has no effect with method {method}. Remove one of them."
        )
    for name in section.get("overrides", ()):
        _refuse_contradictions(section["overrides"][name])
    given = section.given("precision", "block_size", "percentile", "file", "ranges", "overrides")
    return EncodingOptions(granularity=granularity, method=method, **given)


def _refuse_contradictions(override: Section) -> None:
    if override.get("float") and (others := override.given("symmetric", "range", "scale", "offset")):
        raise override.error(f"a float tensor has no {next(iter(others))}. Remove one of the two.")
    if override["range"] and override["scale"]:
        raise override.error("range and scale both set the grid. Keep one.")
    if override["range"] and not override.get("range")[0] < override.get("range")[1]:
        raise override["range"].error("range is [min, max], with min below max.")


def _file(section: Section) -> str | HubFile:
    if isinstance(section.value, str):
        return section.value
    return HubFile(section.get("hub"), **section.given("file", "revision"))


def _data(section: Section, like: Data | None = None) -> Data | None:
    """Images are prepared `like` the calibration images, except as this section says."""
    if not (section := section.expanded("path")):
        return None
    images = {**(like.images if like else {}), **section.given(*_IMAGE_KEYS)}
    return Data(images=images, **section.given("path", "labels", "limit"))
