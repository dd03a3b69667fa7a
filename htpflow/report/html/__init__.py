"""report.html: one file that needs no network, and is the same for the same build."""
