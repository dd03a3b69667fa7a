"""Samples as people keep them: arrays, raw files and images."""
