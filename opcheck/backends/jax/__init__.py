"""Kernels on JAX arrays. Importing this needs no JAX, and starts none of its devices."""

from opcheck.backends.jax.backend import JaxBackend
from opcheck.backends.jax.state import next_key

__all__ = ["JaxBackend", "next_key"]
