"""Evaluation metrics, protocols, result tables and plots."""
