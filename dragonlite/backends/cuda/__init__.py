"""The shared kernels as CUDA C, run through CuPy. CuPy is imported on first use."""
