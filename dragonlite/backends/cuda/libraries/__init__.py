"""Matrix products and convolutions through NVIDIA's libraries, and what stands in for them."""
