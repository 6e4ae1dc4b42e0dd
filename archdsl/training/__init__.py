"""Training a network, and using the run that it leaves."""
