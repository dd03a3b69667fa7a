"""Readers and writers of the vendor's files, which both toolchains share."""
