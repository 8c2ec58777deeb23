"""The oracle: each op's maths in NumPy float64, with gradients and samples of rounding noise."""
