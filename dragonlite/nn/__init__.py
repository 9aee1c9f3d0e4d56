"""Building blocks of trainable models."""
