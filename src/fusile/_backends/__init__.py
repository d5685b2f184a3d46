"""The back ends, which follow `fusile._runtime.protocol`, and the table of their devices.

A back end's `discovery` imports the rest of it when a device is opened, since drivers and compilers are slow
to load and may not be installed.
"""
