"""Typed settings, file locations, and the primitives for private, atomic and encrypted files."""
