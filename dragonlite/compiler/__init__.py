"""A graph and a back end's `Target` in, a `Plan` out."""
