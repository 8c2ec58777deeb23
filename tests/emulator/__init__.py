"""Runs the CUDA kernels of the backend `cupy` on a CPU, so that CI can judge their answers.

It knows nothing of streams, speed or the accuracy of CUDA's own maths library.
"""
