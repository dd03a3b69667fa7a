"""ONNX Runtime's QNN provider, which turns a QDQ model into a DLC, and loads compiled artifacts."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from htpflow.errors import ToolError
from htpflow.toolchains.embedded.wheel import HTP_LIBRARY, library_path

PROVIDER = "QNNExecutionProvider"
# The provider validates ops for some SoC, though the DLC is the same for all. SM8650 has every precision.
_VALIDATING_SOC = "57"
_VERBOSE, _WARNING = 0, 2


@dataclass(frozen=True)
class Source:
    """A model by its path, or its bytes and the folder of its external weights."""

    model: str | bytes
    config: Mapping[str, str] = field(default_factory=dict)


def use_provider(
    options: ort.SessionOptions, provider_options: Mapping[str, str], *, alone: bool = True
) -> None:
    """Make a session run on HTP. With `alone`, no node may fall back to the CPU."""
    if not any(device.ep_name == PROVIDER for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(
            PROVIDER, str(library_path("libonnxruntime_providers_qnn.so"))
        )
    devices = [device for device in ort.get_ep_devices() if device.ep_name == PROVIDER]
    if not devices:
        raise ToolError("ONNX Runtime's QNN provider does not start. Reinstall onnxruntime-qnn.")
    if alone:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(
        devices, {"backend_path": str(library_path(HTP_LIBRARY)), **provider_options}
    )


def dump_dlc(source: Source, folder: Path, *, blockwise: bool, verbose: bool = False) -> str | None:
    """Write a DLC for each partition, and qnn_op_trace.json, into `folder`. Returns the session's error."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = ort.SessionOptions()
    options.log_severity_level = _VERBOSE if verbose else _WARNING
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # That pass would merge a conversion with the Q before it, and keep only the overlap of their ranges.
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    for key, value in source.config.items():
        options.add_session_config_entry(key, value)
    use_provider(
        options,
        {
            "soc_model": _VALIDATING_SOC,
            "offload_graph_io_quantization": "0",
            "enable_block_quant_weight_optimization": str(int(blockwise)),
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(folder),
            "qnn_ir_backend_path": str(library_path("libQnnIr.so")),
            "enable_framework_op_trace": "1",
            "framework_op_trace_dir": str(folder),
        },
    )
    try:
        # Left on, that pass would make up an encoding for any weight that lacks one.
        ort.InferenceSession(
            source.model, options, enable_fallback=False, disabled_optimizers=["WeightBiasQuantization"]
        )
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        return str(error)
    return None


def verbose_log(source: Source, folder: Path, *, blockwise: bool) -> str:
    """Try again, and return the verbose log.

    Only at that level does the provider say which nodes it refuses.
    """
    path = folder.with_suffix(".log")
    with _stderr_to(path):
        dump_dlc(source, folder, blockwise=blockwise, verbose=True)
    return path.read_text(encoding="utf-8", errors="replace")


def load_wrapper(wrapper: str) -> None:
    """Action: open an EPContext model, whose artifact lies beside it."""
    # Inputs are links into the store, and ONNX Runtime wants the artifact in the wrapper's real folder.
    for path in filter(Path.is_file, Path().iterdir()):
        shutil.copyfile(path, "scratch" / path)
    options = ort.SessionOptions()
    use_provider(options, {}, alone=False)  # The CPU may take CPU steps. It has no EPContext kernel.
    try:
        ort.InferenceSession(Path("scratch", wrapper), options, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise ToolError(f"ONNX Runtime does not load {wrapper}, so nothing was packaged: {error}") from None


@contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with path.open("wb") as stream:
            os.dup2(stream.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
