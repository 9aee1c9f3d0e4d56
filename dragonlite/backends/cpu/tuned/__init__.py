"""Kernels that are tiled for the CPU: matrix products and convolutions."""
