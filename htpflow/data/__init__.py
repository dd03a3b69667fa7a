"""Readers for sample data: arrays, raw files and images."""
