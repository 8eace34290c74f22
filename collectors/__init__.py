"""Sample sources: live sensors, recordings and other programs' files."""
