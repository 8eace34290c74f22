"""Files for the system's service manager."""
