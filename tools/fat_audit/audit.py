"""The rules that the fat build must meet."""

from collections.abc import Iterator
from dataclasses import dataclass

from tools.fat_audit.cuobjdump import Kernel

SIZE_BUDGET_BYTES = 40_000_000

# Every architecture of the fat build, with the most shared memory that one block can have there.
SHARED_LIMIT_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90a": 227,
    "sm_100a": 227,
    "sm_103a": 227,
    "sm_110": 227,
    "sm_120a": 99,
    "sm_121a": 99,
}

# Kernels are recognised by these parts of their names.
REQUIRED_KERNELS = ("DecodeKernel", "PrefillKernel", "StoreKernel")
HOT_KERNELS = ("DecodeKernel", "PrefillKernel")
# These use wgmma, and are empty on every other architecture.
WARPGROUP_KERNELS = "WarpgroupPrefillKernel"
WARPGROUP_ARCH = "sm_90a"


@dataclass(frozen=True)
class ArchReport:
    kernels: list[Kernel]
    problems: list[str]


@dataclass(frozen=True)
class Report:
    passed: bool
    size_bytes: int
    problems: list[str]  # Those of the library as a whole.
    architectures: dict[str, ArchReport]


def is_hot(kernel: Kernel) -> bool:
    if WARPGROUP_KERNELS in kernel.name and kernel.arch != WARPGROUP_ARCH:
        return False
    return any(part in kernel.name for part in HOT_KERNELS)


def _kernel_problems(kernel: Kernel) -> Iterator[str]:
    if is_hot(kernel) and not kernel.tensor_core_instructions:
        yield "has no tensor-core instruction"
    if is_hot(kernel) and kernel.local_bytes:
        yield f"keeps {kernel.local_bytes} bytes per thread in local memory (spills or stack)"
    limit = SHARED_LIMIT_KIB[kernel.arch] * 1024
    if kernel.shared_bytes > limit:
        yield f"has {kernel.shared_bytes} bytes of static shared memory; the limit is {limit}"


def _audit_arch(kernels: list[Kernel]) -> ArchReport:
    if not kernels:
        return ArchReport([], ["no machine code; build with --config=fat"])
    missing = [
        f"no kernel is named {part}"
        for part in REQUIRED_KERNELS
        if not any(part in kernel.name for kernel in kernels)
    ]
    faults = [f"{kernel.name} {fault}" for kernel in kernels for fault in _kernel_problems(kernel)]
    return ArchReport(kernels, missing + faults)


def audit(kernels: list[Kernel], size_bytes: int) -> Report:
    architectures = {
        arch: _audit_arch([kernel for kernel in kernels if kernel.arch == arch])
        for arch in SHARED_LIMIT_KIB
    }
    problems = []
    if size_bytes > SIZE_BUDGET_BYTES:
        problems.append(f"the library has {size_bytes} bytes; the budget is {SIZE_BUDGET_BYTES}")
    passed = not problems and not any(arch.problems for arch in architectures.values())
    return Report(passed, size_bytes, problems, architectures)
