"""Functions of functions: gradients and replay."""
