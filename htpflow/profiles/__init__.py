"""One Profile type, its readers and its diff."""
