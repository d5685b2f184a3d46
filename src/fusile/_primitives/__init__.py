"""The operations that are not elementwise: a file for each kind, and a `Primitive` for each operation."""
