"""Receives phone motion over MQTT: the broker, pairing, and message parsing."""
