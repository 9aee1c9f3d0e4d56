"""Values with no graph: dtypes, symbolic sizes, memory, storage and archives of arrays."""
