"""Python to a typed function.

The front end runs a function's syntax tree on abstract values. What is known is computed at once, what is
not becomes a step of the typed function, and calls are inlined. A loop is run until the types at its head
settle.
"""
