"""Kernels compiled by LLVM for the host's processor, run on a small thread pool."""
