"""report.html: one file that needs no network, and is the same for the same build."""

from htpflow.report.html.page import has_report, refresh_report, write_report

__all__ = ["has_report", "refresh_report", "write_report"]
