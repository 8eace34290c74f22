"""Wires the sensors, engine, store, outputs and control socket into the running daemon."""
