"""IR to text: PyTorch source, DOT and tables."""
