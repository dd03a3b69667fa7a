"""Rewrites for HTP, one rule a file. This module and `table` are light: the stage reads them in every run."""
