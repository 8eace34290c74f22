"""The event and status types that the daemon reports, and the formats that other tools read."""
