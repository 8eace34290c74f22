"""Monitors whether the desktop session is locked, active or suspending, and locks it."""
