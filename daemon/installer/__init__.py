"""Installs the service and the system files that it needs."""
