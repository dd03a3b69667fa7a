"""Runs each Action in a process of its own."""
