"""From log-likelihood ratios to trust and a state. Nothing here names a modality."""
