"""The CPU that kernels are compiled for, and its vector width."""

import os

import llvmlite.binding as llvm
from numba import config

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

TRIPLE: str = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()


def _features() -> str:
    if config.CPU_FEATURES is not None:
        return config.CPU_FEATURES
    if config.CPU_NAME:
        return ""  # a CPU chosen by name has that CPU's features, not the host's
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        return ""


FEATURES = _features()


def machine(for_library: bool = False) -> llvm.TargetMachine:
    """LLVM's code generator for the target CPU: for JIT code in this process, or position-independent for a library."""
    in_process = {"reloc": "static" if IS_X86 else "default", "codemodel": "jitdefault", "jit": True}
    placing = {"reloc": "pic", "codemodel": "small"} if for_library else in_process
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=NAME, features=FEATURES, opt=3, **placing)


def _native_vector_bits() -> int:
    if not IS_X86:
        return 128
    if config.CPU_NAME is None and config.CPU_FEATURES is None:
        features = FEATURES.split(",")
        return 512 if "+avx512f" in features else 256 if "+avx2" in features else 128
    # Only LLVM knows which features a name implies, so see which registers it takes for a wide integer sum.
    probe = "define <16 x i32> @f(<16 x i32> %a, <16 x i32> %b) { %c = add <16 x i32> %a, %b ret <16 x i32> %c }"
    sums = "".join(line for line in machine().emit_assembly(llvm.parse_assembly(probe)).splitlines() if "padd" in line)
    return 512 if "zmm" in sums else 256 if "ymm" in sums else 128


def _vector_bits() -> int:
    # A width beyond the CPU's is slow, since LLVM splits each vector, but lets any machine test every tile shape.
    forced = os.environ.get("HOTLOOP_VECTOR_BITS")
    if forced and forced not in ("128", "256", "512"):
        raise ValueError(f"HOTLOOP_VECTOR_BITS must be 128, 256 or 512, got {forced!r}")
    return int(forced) if forced else NATIVE_BITS


NATIVE_BITS = _native_vector_bits()
VECTOR_BITS = _vector_bits()
VECTOR_BYTES = VECTOR_BITS // 8
VECTOR_REGISTERS = 32 if VECTOR_BITS == 512 or IS_ARM else 16
