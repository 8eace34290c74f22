"""Converts samples to calibrated log-likelihood ratios (LLRs), and trains and evaluates the models."""
