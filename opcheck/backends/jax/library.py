"""JAX itself, or why it cannot be imported."""

IMPORT_ERROR: str | None = None
try:
    import jax
except (ImportError, RuntimeError) as error:  # the latter if jaxlib does not fit
    IMPORT_ERROR = str(error).partition("\n")[0]
    jax = None  # type: ignore[assignment]

__all__ = ["IMPORT_ERROR", "jax"]
