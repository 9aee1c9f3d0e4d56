"""Plumbing that knows nothing of graphs: files, limits, lazy imports and progress."""
