"""The float model: loading, static shapes, import passes and splitting."""
