"""The Python API: profile a context or a DLC that is already built, with the QAIRT SDK."""

from collections.abc import Iterable

from htpflow.toolchains.standalone import (
    HtpProfileArtifacts,
    estimate_htp_profile_result,
    generate_htp_profile_result,
)

__all__ = [
    "HtpProfileArtifacts",
    "estimate_htp_profile_result",
    "generate_htp_profile_result",
    "view_reports",
]


def view_reports(results: Iterable[HtpProfileArtifacts]) -> None:
    """Open the reports in qairt-visualizer if it is installed, and else print their paths."""
    try:
        import qairt_visualizer
    except ImportError:
        for result in results:
            print(f"{result.binary_path}:", result.qhas_html, *result.visualizer_reports(), sep="\n  ")
        return
    for result in results:
        # It can draw a DLC's graph, but not a context's.
        model = [str(result.binary_path)] if result.prepare_mode == "online" else []
        qairt_visualizer.view(*model, reports=result.visualizer_reports())
