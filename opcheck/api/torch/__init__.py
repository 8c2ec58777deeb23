"""The ways in that start from the user's PyTorch tensors."""
