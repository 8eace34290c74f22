"""Captures the keyboard, the mouse and pen tablets."""
