"""opcheck's own CUDA kernels, run through CuPy. Nothing here is public but the backend's name."""
