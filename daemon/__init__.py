"""Turns log-likelihood ratios into trust events. Holds the store, the service and the command line."""

__version__ = "0.3.0"
