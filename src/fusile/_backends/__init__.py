"""The back ends. Each follows `fusile._runtime.protocol`, and is imported when its devices are asked for."""
