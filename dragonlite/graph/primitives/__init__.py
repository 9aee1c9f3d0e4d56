"""The primitive operators. Every other operator is a composition of these."""
