"""Arithmetic on tensors. A kernel knows no graph and no nn.Module."""
