"""How a net runs: fused plans for whole passes, layer mode for the rest, and replay."""
