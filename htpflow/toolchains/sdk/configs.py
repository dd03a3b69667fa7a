"""The JSON files behind `--config_file`: a wrapper, which names the files that hold the settings.

The tools ignore a misspelt key or graph name, so the context's gate reads the settings back.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from htpflow.spec.pipeline import Target
from htpflow.toolchains.sdk.invocation import json_text

WRAPPER = "htp_config.json"
EXTENSIONS = "libQnnHtpNetRunExtensions.so"

Settings = dict[str, Any]


def compile_settings(graphs: Sequence[str], target: Target) -> Settings:
    settings: Settings = {"devices": [{"soc_id": target.soc.id, "dsp_arch": f"v{target.soc.arch}"}]}
    options = {"O": target.optimization, "hvx_threads": target.hvx_threads, "dlbc": int(target.dlbc) or None}
    chosen = {key: value for key, value in options.items() if value is not None}
    if graphs:
        settings["graphs"] = [{"graph_names": list(graphs), "vtcm_mb": target.vtcm_mb, **chosen}]
    if len(graphs) > 1:
        settings["context"] = {"weight_sharing_enabled": True}
    return settings


def bundle_settings(graphs: Sequence[str], target: Target, weight_sharing: bool) -> Settings:
    settings = compile_settings(graphs, target)
    context = {**settings.get("context", {}), "reference_weight_sharing_enabled": weight_sharing}
    return {**settings, "context": context}


def hextimate_settings(graphs: Sequence[str], target: Target) -> Settings:
    """Hextimate has no switch: tracing a compile for a SoC that it has a model of is the request."""
    return at_full_speed(compile_settings(graphs, target), profiling_level="linting")


def at_full_speed(settings: Settings, **device_settings: str) -> Settings:
    cores = [{"core_id": 0, "perf_profile": "burst", "rpc_control_latency": 100}]
    return {**settings, "devices": [{**settings["devices"][0], **device_settings, "cores": cores}]}


def for_one_soc(settings: Settings) -> dict[str, str]:
    name = "htp_backend_ext.json"
    return _wrapped({name: settings}, config_file_path=name)


def for_several_socs(settings_by_soc: Mapping[str, Settings]) -> dict[str, str]:
    files = {f"htp_backend_ext_{soc}.json": settings for soc, settings in settings_by_soc.items()}
    return _wrapped(files, per_soc_config_file_path=list(files))


def _wrapped(files: Mapping[str, Settings], **pointer: Any) -> dict[str, str]:
    wrapper = {"backend_extensions": {"shared_library_path": EXTENSIONS, **pointer}}
    return {name: json_text(content) for name, content in {**files, WRAPPER: wrapper}.items()}
