"""Trains any modality's model from its recipe and labeled data sets, and packs it into a bundle."""
