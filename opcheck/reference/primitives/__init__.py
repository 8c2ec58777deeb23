"""The differentiable building blocks that ops are written in, beyond the operators of `Var`."""
