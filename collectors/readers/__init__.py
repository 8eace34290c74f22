"""Readers for recordings: the native format, and the formats of other programs and public data sets."""
