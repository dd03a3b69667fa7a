"""The shared cache: records and blobs at any fsspec URL. fsspec is imported on first use."""
