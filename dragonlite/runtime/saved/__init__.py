"""Functions as files: `writer` makes a GraphDef of a `Form`, and `reader` rebuilds the graph."""
