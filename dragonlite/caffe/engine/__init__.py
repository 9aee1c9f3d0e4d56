"""Building a net from its definition, and running its passes."""
