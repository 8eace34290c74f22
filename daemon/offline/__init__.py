"""Offline processing of recordings and simulations. It needs no daemon and never writes to the store."""
