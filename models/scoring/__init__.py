"""Converts windows to calibrated log-likelihood ratios with a trained bundle. It does not import torch."""
