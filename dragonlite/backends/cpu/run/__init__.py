"""Running compiled kernels: the table of launches and the thread pool."""
