"""Delivers events to other tools. Each output type is one module, imported only when it is configured."""
