"""From a kernel to code that this process can call, through llvmlite.

llvmlite runs each of its calls under one lock of its own and without the GIL, so any thread may use this.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import llvmlite.binding as binding

from fusile._compiler import ir, llvm
from fusile._runtime.protocol import Loaded, Outline

#: The time to optimize a kernel grows with the square of its checks, and is some seconds for this many.
#: One with more is only tidied, which takes linear time.
MOST_CHECKS = 256
#: A linker keeps 9 kB of each library that has been closed. So it gets only so many, and ends with the last.
LIBRARIES_PER_LINKER = 64


class Host:
    """LLVM, set up for one model of this machine's architecture."""

    def __init__(self, cpu: str, features: str) -> None:
        self.triple, self.cpu, self.features = binding.get_process_triple(), cpu, features
        target = binding.Target.from_triple(self.triple)
        self.machine, self.hasty_machine = (
            target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small")
            for level in (2, 0)
        )


def _this_host() -> Host:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = ",".join(sorted(binding.get_host_cpu_features().flatten().split(",")))
    except RuntimeError:  # LLVM can't ask every system; the CPU's name implies a safe set
        features = ""
    return Host(binding.get_host_cpu_name(), features)


_HOST = _this_host()
_library_numbers = itertools.count()
_compiling = threading.Lock()  # a target machine serves one module at a time


def identity() -> str:
    """All that the machine code depends on besides its source."""
    version = ".".join(map(str, binding.llvm_version_info))
    return f"LLVM {version} {_HOST.triple} {_HOST.cpu} {_HOST.features}"


def translate(kernel: ir.Kernel) -> str:
    is_arm, has = _HOST.triple.startswith(("aarch64", "arm64")), _HOST.features.split(",").__contains__
    return llvm.translate(
        kernel,
        converts_half=is_arm or has("+f16c"),
        masks_lanes=has("+avx512bw"),
        fuses=is_arm or has("+fma"),
    )


def compile(source: str) -> bytes:
    """An optimized object file for this CPU."""
    with _optimized(source) as module:
        return _machine_for(source).emit_object(module)


def assembly(source: str) -> str:
    """What `compile` gives, as text."""
    with _optimized(source) as module:
        return _machine_for(source).emit_assembly(module)


def load(binary: bytes, outline: Outline) -> Loaded:
    builder = binding.JITLibraryBuilder().add_object_img(binary).add_current_process()
    number = next(_library_numbers)
    linker = _linker(number // LIBRARIES_PER_LINKER)
    library = builder.export_symbol(llvm.ENTRY).link(linker, f"{outline.name!a} {number}")
    library.linker = linker
    return Loaded(library[llvm.ENTRY], library)


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    # JITLink keeps an object's sections together, which the small code model relies on.
    return binding.create_lljit_compiler(_HOST.machine, use_jit_link=True, suppress_errors=True)


def _machine_for(source: str) -> Any:
    return _HOST.hasty_machine if llvm.count_checks(source) > MOST_CHECKS else _HOST.machine


@contextmanager
def _optimized(source: str) -> Iterator[Any]:
    # A context never forgets a constant or a metadata node, so each module has its own.
    with _compiling, binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple = _HOST.triple
        module.data_layout = str(_HOST.machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = True
        with binding.create_pass_builder(_HOST.machine, options) as passes:
            is_thorough = _machine_for(source) is _HOST.machine
            _run(passes.getModulePassManager() if is_thorough else _tidying(), module, passes)
            _inline_vector_versions(module, passes)
        yield module


def _tidying() -> Any:
    pipeline = binding.create_new_module_pass_manager()
    pipeline.add_always_inliner_pass()
    pipeline.add_sroa_pass()
    pipeline.add_simplify_cfg_pass()
    return pipeline


def _inline_vector_versions(module: Any, passes: Any) -> None:
    """The vector versions of a function had to stay visible, in case the vectorizer came to call them."""
    for function in module.functions:
        if not function.is_declaration and function.name != llvm.ENTRY:
            function.linkage = "internal"
    pipeline = binding.create_new_module_pass_manager()
    pipeline.add_always_inliner_pass()
    pipeline.add_global_dead_code_eliminate_pass()
    _run(pipeline, module, passes)


def _run(pipeline: Any, module: Any, passes: Any) -> None:
    pipeline.run(module, passes)
    # Closing a pipeline frees nothing, since another base class hides this method: 90 kB for each kernel.
    binding.NewPassManager._dispose(pipeline)
    pipeline.detach()
