"""Samples, windows, the modality protocol and errors: all that collectors may import from `models`."""
