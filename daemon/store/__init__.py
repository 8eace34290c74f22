"""Persistent storage: the key, signatures, consent, switches and events."""
