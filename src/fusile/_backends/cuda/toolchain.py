"""From a kernel to a function on the GPU, through NVRTC. Only `load` needs a driver."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cuda.bindings import driver, nvrtc

from fusile._backends.cuda.driver import call, loading
from fusile._compiler import c
from fusile._compiler.c_dialects import DIALECTS
from fusile._errors import CompileError
from fusile._runtime.protocol import Loaded, Outline

if TYPE_CHECKING:
    from fusile._compiler.ir import Kernel

OPTIONS = (
    "--std=c++17",
    *("--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false"),
    # Leaving out the declarations that no kernel uses saves 10 ms of every compile.
    *("--minimal", "--builtin-move-forward=false", "--builtin-initializer-list=false"),
    "--no-cache",  # NVRTC's own would duplicate the runtime's, and starts the driver
)


#: Set in the address of a function that waits for earlier kernels itself. `_native/runtime/cuda.c` reads it.
STARTS_EARLY = 1


class CudaToolchain:
    def __init__(self, architecture: int, context: Any = None) -> None:
        """`architecture` is the compute capability without its dot: 90 for an H100."""
        self._context = context
        self._dialect = "hopper" if architecture >= 90 else "cuda"
        with loading("NVRTC"):
            self.version = "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
        # A GPU that is newer than NVRTC gets PTX, which its driver finishes.
        known = _checked(nvrtc.nvrtcGetSupportedArchs())
        self._native = architecture in known
        target = (
            f"sm_{architecture}" if self._native else f"compute_{max(a for a in known if a < architecture)}"
        )
        target += "a" * (target == "sm_90")  # which adds the instructions that only Hopper has
        self._options = [option.encode() for option in (f"--gpu-architecture={target}", *OPTIONS)]

    def identity(self) -> str:
        return f"NVRTC {self.version} {self._options}"

    def translate(self, kernel: Kernel) -> str:
        return c.translate(kernel, self._dialect)

    def compile(self, source: str) -> bytes:
        return self._build(source, "CUBIN" if self._native else "PTX")

    def assembly(self, source: str) -> str:
        return self._build(source, "PTX").rstrip(b"\0").decode()

    def load(self, binary: bytes, outline: Outline) -> Loaded:
        with self._context:
            module = call(driver.cuModuleLoadData, binary)
            function = int(call(driver.cuModuleGetFunction, module, c.entry_name(outline.name).encode()))
        is_early = outline.early and DIALECTS[self._dialect].starts_early
        return Loaded(function | STARTS_EARLY * is_early, module)

    def _build(self, source: str, product: str) -> bytes:
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(self._options), self._options)
            if status:
                log = _fetch(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                raise CompileError(f"NVRTC refused a kernel: {log or status.name}")
            return _fetch(program, product)
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, product: str) -> bytes:
    contents = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{product}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{product}")(program, contents))
    return bytes(contents)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed with {result[0].name}")
    return result[-1]
