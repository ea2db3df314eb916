"""Reads what cuobjdump says about each kernel in a binary."""

import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# An opcode that ends in MMA: HMMA, HGMMA, QMMA, UTCHMMA. HFMA2.MMA is an ordinary multiply-add.
_FUNCTION_OR_MMA = re.compile(r"Function : (\S+)|\*/\s+(?:@!?\w+ )?[A-Z]+MMA\b")
_ARCH_OR_USAGE = re.compile(r"^arch = (\w+)|^ Function (\S+):\n(.*)", re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """One kernel's machine code for one architecture."""

    name: str  # Mangled.
    arch: str
    registers: int
    local_bytes: int  # Per thread: the stack frame, which holds spills, and other local memory.
    shared_bytes: int  # Static, with the 1 KiB that sm_90 and later reserve.
    tensor_core_instructions: int


def _cuobjdump(binary: Path, *options: str) -> str:
    return subprocess.check_output(["cuobjdump", *options, binary], text=True)


def count_tensor_core_instructions(sass: str) -> Counter[str]:
    """Counts by function, in the disassembly of one architecture."""
    counts: Counter[str] = Counter()
    function = ""
    for match in _FUNCTION_OR_MMA.finditer(sass):
        if match[1]:
            function = match[1]
        else:
            counts[function] += 1
    return counts


def _resource_usage(binary: Path) -> dict[str, dict[str, dict[str, int]]]:
    """Maps architecture, kernel and resource (REG, STACK, ...) to an amount."""
    usage: dict[str, dict[str, dict[str, int]]] = {}
    arch = ""
    for match in _ARCH_OR_USAGE.finditer(_cuobjdump(binary, "--dump-resource-usage")):
        if match[1]:
            arch = match[1]
        else:
            amounts = {key: int(value) for key, value in re.findall(r"(\S+):(\d+)", match[3])}
            usage.setdefault(arch, {})[match[2]] = amounts
    return usage


def read_kernels(binary: Path) -> list[Kernel]:
    """Lists the kernels that have machine code. PTX does not count."""
    usage = _resource_usage(binary)

    def read_arch(arch: str) -> list[Kernel]:
        sass = _cuobjdump(binary, "--dump-sass", "--gpu-architecture", arch)
        counts = count_tensor_core_instructions(sass)
        return [
            Kernel(name, arch, use["REG"], use["STACK"] + use["LOCAL"], use["SHARED"], counts[name])
            for name, use in usage[arch].items()
        ]

    with ThreadPoolExecutor() as pool:
        return [kernel for kernels in pool.map(read_arch, usage) for kernel in kernels]
