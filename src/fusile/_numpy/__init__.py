"""NumPy's everyday functions, composed from the core's primitives so that they fuse and differentiate.

Nothing here writes a kernel or a derivative. A function reads elements on the host only if its docstring
says that it waits.
"""
