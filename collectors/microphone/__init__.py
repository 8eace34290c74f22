"""Captures live audio through sounddevice."""
