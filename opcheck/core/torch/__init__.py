"""The arrays of large cases, in PyTorch's memory."""
