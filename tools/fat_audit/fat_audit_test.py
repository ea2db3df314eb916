import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from tools.fat_audit.audit import SHARED_LIMIT_KIB, audit
from tools.fat_audit.cuobjdump import Kernel, count_tensor_core_instructions
from tools.fat_audit.fat_audit import main


def sound_kernels():
    return [
        Kernel(name, arch, 64, local_bytes=0, shared_bytes=0, tensor_core_instructions=mma)
        for arch in SHARED_LIMIT_KIB
        for name, mma in [("DecodeKernel", 8), ("PrefillKernel", 8), ("StoreKernel", 0)]
    ]


def problems(kernels):
    report = audit(kernels, size_bytes=1)
    found = [f"{name}: {p}" for name, arch in report.architectures.items() for p in arch.problems]
    assert report.passed == (not found)
    return found


def problems_with(name, arch, **changes):
    return problems(
        [replace(k, **changes) if (k.name, k.arch) == (name, arch) else k for k in sound_kernels()]
    )


def test_sound_library_passes():
    assert problems(sound_kernels()) == []


def test_missing_architecture():
    kernels = [kernel for kernel in sound_kernels() if kernel.arch != "sm_110"]
    assert problems(kernels) == ["sm_110: no machine code; build with --config=fat"]


@pytest.mark.parametrize("name", ["DecodeKernel", "StoreKernel"])
def test_renamed_kernel_does_not_escape_the_audit(name):
    kernels = [k for k in sound_kernels() if (k.name, k.arch) != (name, "sm_87")]
    assert problems(kernels) == [f"sm_87: no kernel is named {name}"]


@pytest.mark.parametrize("name", ["DecodeKernel", "PrefillKernel"])
def test_hot_kernel_needs_tensor_cores_and_no_local_memory(name):
    assert problems_with(name, "sm_86", tensor_core_instructions=0) == [
        f"sm_86: {name} has no tensor-core instruction"
    ]
    assert problems_with(name, "sm_86", local_bytes=8) == [
        f"sm_86: {name} keeps 8 bytes per thread in local memory (spills or stack)"
    ]


def test_warpgroup_kernel_may_be_empty_but_on_sm_90a():
    empty = [Kernel("WarpgroupPrefillKernel", arch, 4, 0, 0, 0) for arch in SHARED_LIMIT_KIB]
    assert problems(sound_kernels() + empty) == [
        "sm_90a: WarpgroupPrefillKernel has no tensor-core instruction"
    ]


def test_other_kernels_may_use_the_stack():
    assert problems_with("StoreKernel", "sm_80", local_bytes=8) == []


def test_shared_memory_limit_is_per_architecture():
    assert problems_with("StoreKernel", "sm_90a", shared_bytes=101377) == []
    assert problems_with("StoreKernel", "sm_120a", shared_bytes=101376) == []
    assert problems_with("StoreKernel", "sm_120a", shared_bytes=101377) == [
        "sm_120a: StoreKernel has 101377 bytes of static shared memory; the limit is 101376"
    ]


def test_size_budget():
    assert audit(sound_kernels(), 40_000_000).passed
    report = audit(sound_kernels(), 40_000_001)
    assert not report.passed
    assert report.problems == ["the library has 40000001 bytes; the budget is 40000000"]


def test_only_matrix_opcodes_count_as_tensor_core_instructions():
    sass = """
        Function : Scalar
        /*0020*/                   HFMA2.MMA R5, -RZ, RZ, 2, 0 ;
        Function : Tensor
        /*0140*/                   HMMA.16816.F32 R4, R12, R16, R4 ;
        /*0150*/              @!P0 HGMMA.64x8x16.F32 R24, gdesc[UR4], R24 ;
    """
    assert count_tensor_core_instructions(sass) == {"Tensor": 2}


def test_finds_the_faults_in_compiled_kernels(capsys):
    assert main([os.environ["FAULTY_KERNELS"], "--json"]) == 1
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert report["size_bytes"] == Path(os.environ["FAULTY_KERNELS"]).stat().st_size
    for name in ["sm_80", "sm_90a"]:
        arch = report["architectures"][name]
        kernels = {kernel["name"]: kernel for kernel in arch["kernels"]}
        assert kernels["SoundDecodeKernel"]["tensor_core_instructions"] == 1
        assert kernels["SharedStoreKernel"]["shared_bytes"] in (4096, 4096 + 1024)
        assert sorted(arch["problems"]) == [
            "ScalarDecodeKernel has no tensor-core instruction",
            "StackPrefillKernel has no tensor-core instruction",
            "StackPrefillKernel keeps 2048 bytes per thread in local memory (spills or stack)",
        ]
        assert f"error: {name}: ScalarDecodeKernel" in output.err


def test_file_without_device_code(capsys):
    assert main([__file__]) == 2
    assert "cuobjdump cannot read" in capsys.readouterr().err
