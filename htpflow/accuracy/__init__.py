"""Compares compiled outputs with the float model's, and finds where accuracy was lost."""
