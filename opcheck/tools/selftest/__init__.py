"""The self-test: what a backend's class gets wrong, whatever its kernels compute."""
