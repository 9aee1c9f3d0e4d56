"""pycaffe, on DragonLite."""
