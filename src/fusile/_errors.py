"""The exceptions that Fusile adds. Everywhere else it raises the built-in type that NumPy raises."""


class KernelError(RuntimeError):
    """Code that ran on a device failed a bounds check or an assertion, or raised. The device is unharmed."""

    #: Nothing was computed from the failure, so every array can still be read.
    only_dropped_a_write = False

    def __init__(self, message: str, filename: str | None = None, lineno: int | None = None) -> None:
        super().__init__(message)
        self.filename = filename
        self.lineno = lineno


class KernelIndexError(KernelError, IndexError):
    """An index was found out of range on the device."""


class KernelValueError(KernelError, ValueError):
    """A value that NumPy refuses was found on the device."""


class CompileError(Exception):
    """A function cannot be turned into a kernel."""


class LaunchError(CompileError, ValueError):
    """The size and the group of a launch do not suit the kernel or the device."""


class KernelArgumentError(TypeError):
    """A kernel reads an argument or a captured variable that cannot travel to the device."""


class DeviceError(RuntimeError):
    """A device is missing, or its driver failed."""


class OutOfMemoryError(MemoryError):
    """A device has no room for an array, even after its caches were emptied."""
