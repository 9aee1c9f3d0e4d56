"""The real CuPy on host memory, with kernels run and checked on the CPU. See ../../README.md."""
