"""A product in one kernel with a neighbouring nest, which saves writing a large array and reading it back.

readers   when a product absorbs the nest that reads it; `epilogue` and `epilogue_cpu`, those kernels
tensor    the tiles of `epilogue` on tensor cores
sources   when it absorbs the nest that computes its matrix; `few_rows` and `few_rows_cpu`, those kernels
matrices  what both need to line a nest up with a product
"""
