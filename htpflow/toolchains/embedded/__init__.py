"""The toolchain in the onnxruntime-qnn wheel. This module plans its Actions, and loads none of it."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from htpflow.engine.action import Action, File, Files, Json, Record, named, total_size, under
from htpflow.engine.identity import versions
from htpflow.engine.task import Job, Made
from htpflow.quantization.evidence import Converted
from htpflow.spec.pipeline import Target
from htpflow.toolchains.embedded.wheel import compiler_problem, compiler_version
from htpflow.toolchains.evidence import Appended, Bundled, Compiled, ConverterReport, Dlc, Io
from htpflow.toolchains.names import names_of

__all__ = ["EmbeddedToolchain", "compiler_problem"]

# Peak memory is the libraries' own, and several copies of the weights.
_LIBRARY_BYTES = 200_000_000
_COPIES = 6


class EmbeddedToolchain:
    workarounds: ClassVar[tuple[str, ...]] = (
        "widen_between_products",
        "lpbq_grid",
        "gemm_as_conv",
        "batch_norm_as_conv",
        "prelu_on_rows",
        "edge_pad_as_gather",
        "equal_as_bounds",
    )

    def compiled_name(self, tensor: str) -> str:
        return tensor

    def convert(
        self, job: Job, model: Files, overrides: File, qdq: Files, io: Io, graph: str
    ) -> Made[ConverterReport]:
        """This library has no float DLC with encodings. The QDQ model stands in its place."""
        return Made(qdq, {"float_fallback": [], "ignored_encodings": []})

    def quantize(self, job: Job, converted: Made[Converted], graph: str) -> Dlc:
        facts = converted.evidence
        params = {
            "graph": graph,
            **_io_names(facts["io"]),
            "nodes": facts["nodes"],
            "added_nodes": facts["added_nodes"],
            "blockwise": bool(facts["blockwise"]),
        }
        inputs = named("model_encoded.onnx", converted.files)
        record = job.run(_action("quantize:write_dlc", inputs, params, versions("onnxruntime")))
        files = {**named("model.dlc", record.files), "quantize.log": record.log}
        return Made(files, record.evidence, kept=named("names.json", record.files))

    def compile(self, job: Job, graphs: Sequence[Dlc], target: Target) -> Made[Compiled]:
        record = job.run(_action("compiler:write_context", _dlcs(graphs), _compile_params(graphs, target)))
        return Made({**record.files, "context.log": record.log}, record.evidence)

    def bundle(
        self, job: Job, graphs: Sequence[Dlc], targets: Sequence[Target], weight_sharing: bool
    ) -> Made[Bundled]:
        """A chain of appends, each cached, so a new last target costs one compile."""
        evidence: Bundled = {"refusals": {}, "contexts": [], "lowerings": {}, "load_errors": {}}
        logs: dict[str, File] = {}
        base: dict[str, File] = {}
        for target in targets:
            soc = target.soc.name
            params = {**_compile_params(graphs, target), "weight_sharing": weight_sharing}
            record = job.run(_action("fcb:append_context", _dlcs(graphs) | base, params))
            logs[f"bundle.{soc}.log"] = record.log
            appended: Appended = record.evidence
            if refusals := appended["refusals"]:
                evidence["refusals"][soc] = refusals
                return Made(logs, evidence)
            evidence["contexts"] = appended["contexts"]
            evidence["lowerings"][soc] = appended["lowerings"]
            base = {"base.dlc": record.files["bundle.dlc"]}
        bundle = {"bundle.dlc": base["base.dlc"]}
        if not weight_sharing and len(graphs) == 1:
            evidence.update(job.run(_action("emulator:load_contexts", bundle, {})).evidence)
        return Made(bundle | logs, evidence)

    def estimate(self, job: Job, graph: Dlc, target: Target) -> Made[Compiled]:
        params = {"graph": graph.evidence["graph"], "target": _options(target)}
        record = job.run(_action("hextimate:estimate", _dlcs([graph]), params))
        return Made({**record.files, "profile.log": record.log}, record.evidence)

    def emulate(self, job: Job, context: File, inputs: Files, io: Io) -> Record:
        params = {"samples": sorted({name.partition("/")[0] for name in inputs}), **_io_names(io)}
        return job.run(
            _action("emulator:run_context", {"context.bin": context, **under("inputs", inputs)}, params)
        )

    def load_wrapper(self, job: Job, wrapper: str, files: Files) -> str | None:
        if compiler_problem():
            return "this machine has no HTP emulator"
        job.run(_action("provider:load_wrapper", files, {"wrapper": wrapper}, versions("onnxruntime")))
        return None


def _action(
    function: str, inputs: Files, params: Mapping[str, Json], tools: Mapping[str, str] | None = None
) -> Action:
    return Action(
        f"{__name__}.{function}",
        inputs,
        params,
        tools={**compiler_version(), **(tools or {})},
        memory_bytes=_LIBRARY_BYTES + _COPIES * total_size(inputs),
        needs=("toolchain:embedded",),
    )


def _io_names(io: Io) -> dict[str, list[str]]:
    return {"inputs": names_of(io["inputs"]), "outputs": names_of(io["outputs"])}


def _compile_params(graphs: Sequence[Dlc], target: Target) -> dict[str, Json]:
    return {"graphs": [graph.evidence["graph"] for graph in graphs], "target": _options(target)}


def _dlcs(graphs: Sequence[Dlc]) -> dict[str, File]:
    inputs: dict[str, File] = {}
    for graph in graphs:
        inputs |= under(graph.evidence["graph"], {"model.dlc": graph.files["model.dlc"], **graph.kept})
    return inputs


def _options(target: Target) -> dict[str, Json]:
    return {**vars(target), "soc": target.soc.name}
