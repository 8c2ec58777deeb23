"""Sound and faulty kernels, for the benchmarks and the tests."""
