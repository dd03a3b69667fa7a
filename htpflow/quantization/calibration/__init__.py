"""Calibration: the range of every activation, over sample data."""
