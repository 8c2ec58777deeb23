"""A PyTorch function as a reference: each ATen call is redone in float64, with rounding noise."""
