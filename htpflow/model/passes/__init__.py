"""The import passes, which rewrite the float model. Each has a row in `htpflow.passes`."""
