"""Pending expressions, and how they become kernels.

graph       nodes, views and constants; `procedures`, the nodes that do not fuse
evaluation  when nodes run; `writes`, when memory changes
flat        the graph as a key, for the warm path; `plan`, the launches cached under it
partition   which nodes share a kernel; `tracer`, the loop `nest` of each
schedules   who computes which point, through `spec` and `emitter`
"""
