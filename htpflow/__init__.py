"""Incremental, gated builds from ONNX to Qualcomm Hexagon NPU contexts.

The names in `__all__` are the Python API. Every module within the package is private.
"""

import importlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from htpflow.api import (
        HtpProfileArtifacts,
        estimate_htp_profile_result,
        generate_htp_profile_result,
        view_reports,
    )
    from htpflow.errors import HtpflowError, InputError, SpecError, ToolError
    from htpflow.runs.dodo import Pipelines

__version__ = "0.1.0"
__all__ = [
    "HtpProfileArtifacts",
    "HtpflowError",
    "InputError",
    "Pipelines",
    "SpecError",
    "ToolError",
    "estimate_htp_profile_result",
    "generate_htp_profile_result",
    "view_reports",
]

# Read by these libraries when they are first imported, here and in every worker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> object:
    """Imports on first use, because every worker and every idle run imports this module."""
    if name not in __all__:
        raise AttributeError(f"module 'htpflow' has no attribute {name!r}")
    home = "errors" if name.endswith("Error") else "runs.dodo" if name == "Pipelines" else "api"
    return getattr(importlib.import_module(f"htpflow.{home}"), name)
