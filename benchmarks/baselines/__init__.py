"""The two baselines of Baldwin et al., implemented without their original papers; see each module."""
