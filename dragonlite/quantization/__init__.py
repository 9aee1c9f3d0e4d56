"""`quantize`: calibrates a net or a function, so that it runs in int8."""
