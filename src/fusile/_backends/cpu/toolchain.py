"""From a kernel to code that this process can call, through llvmlite.

llvmlite runs each of its calls under one lock of its own and without the GIL, so any thread may use this.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as binding

from fusile._compiler import ir, llvm
from fusile._runtime.protocol import Loaded


class Host:
    """LLVM, set up for one model of this machine's architecture."""

    def __init__(self, cpu: str, features: str) -> None:
        self.triple, self.cpu, self.features = binding.get_process_triple(), cpu, features
        self.machine = binding.Target.from_triple(self.triple).create_target_machine(
            cpu, features, opt=2, reloc="pic", codemodel="small"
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
# JITLink keeps an object's sections together, which the small code model relies on.
_LINKER = binding.create_lljit_compiler(_HOST.machine, use_jit_link=True, suppress_errors=True)
_library_numbers = itertools.count()
_compiling = threading.Lock()  # a target machine serves one module at a time


def identity() -> str:
    """All that the machine code depends on besides its source."""
    version = ".".join(map(str, binding.llvm_version_info))
    return f"LLVM {version} {_HOST.triple} {_HOST.cpu} {_HOST.features}"


def translate(kernel: ir.Kernel) -> str:
    converts_half = _HOST.triple.startswith(("aarch64", "arm64")) or "+f16c" in _HOST.features
    return llvm.translate(kernel, converts_half=converts_half, masks_lanes="+avx512bw" in _HOST.features)


def compile(source: str) -> bytes:
    """An optimized object file for this CPU."""
    with _optimized(source) as module:
        return _HOST.machine.emit_object(module)


def assembly(source: str) -> str:
    """What `compile` gives, as text."""
    with _optimized(source) as module:
        return _HOST.machine.emit_assembly(module)


def load(binary: bytes, kernel: ir.Kernel) -> Loaded:
    builder = binding.JITLibraryBuilder().add_object_img(binary).add_current_process()
    name = f"{kernel.name!a} {next(_library_numbers)}"
    library = builder.export_symbol(llvm.ENTRY).link(_LINKER, name)
    return Loaded(library[llvm.ENTRY], library)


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
            _run(passes.getModulePassManager(), module, passes)
            _inline_vector_versions(module, passes)
        yield module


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
