"""Recording of episodes directly to RLDS, from an environment or from a custom loop."""
