"""What a net looks like, found without its weights or its data."""
