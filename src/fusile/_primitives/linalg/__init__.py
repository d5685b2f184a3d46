"""Factorizations. Operands are stacks of matrices, of one batch shape and of one dtype that LAPACK has."""
