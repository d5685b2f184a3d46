"""Kernels that are no map and no reduction: indexing, scans, compaction, counting, sorting, random numbers.

What can be computed one element at a time is an operation for the fusion engine. The rest takes dense memory
and gives new memory. No group ever waits for another, so nothing here depends on the order in which a device
schedules them, or can hang.
"""
