"""The primitive operators, which have kernels. Every other operator is composed of these."""
