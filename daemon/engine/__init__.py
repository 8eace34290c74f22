"""From samples to trust and decisions: scoring, learning, the trust filter and the guard. No I/O."""
