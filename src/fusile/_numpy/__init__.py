"""NumPy's functions, and the methods of an array. They check arguments and apply `_primitives`.

Most are formulas in other functions, so they fuse and differentiate with no rules of their own. A function
reads elements on the host only if its docstring says that it waits.
"""
