"""Evaluates false alarms and intruder detection by replaying data sets through the daemon's pipeline."""
