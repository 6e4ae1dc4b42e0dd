"""Looking inside a network: its features, their rank and its effective receptive field."""
