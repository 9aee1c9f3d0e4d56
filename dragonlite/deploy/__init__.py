"""Taking a net out of Python: its graph alone, and that graph as an object file for C."""
