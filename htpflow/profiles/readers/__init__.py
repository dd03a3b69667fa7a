"""One file for each format. None of them names a SoC that the format does not."""
