"""Turns the reports of real runs into results."""

import json
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from tools.receipts.receipt import Result

FORMAT_OPERATIONS = ("store", "load", "decode", "prefill")
OPERATIONS = (*FORMAT_OPERATIONS, "merge")


def _listed(test: ElementTree.Element, name: str) -> set[str]:
    values = (found.get("value", "") for found in test.findall(f".//property[@name='{name}']"))
    return {item for value in values for item in value.split(",") if item}


def read_gtest(report: Path, architecture: str, device: str) -> Result:
    """Tests say what they ran in the properties `operations` and `formats`."""
    tests = ElementTree.parse(report).findall(".//testcase")
    for test in tests:
        if test.find("failure") is not None or test.find("error") is not None:
            raise ValueError(f"{report}: {test.get('classname')}.{test.get('name')} failed")
    passed = [test for test in tests if test.get("result") == "completed"]
    if not passed:
        raise ValueError(f"{report}: no test ran")
    formats: dict[str, set[str]] = defaultdict(set)
    for test in passed:
        for operation in _listed(test, "operations"):
            if operation not in OPERATIONS:
                raise ValueError(f"{report}: {operation} is not one of {', '.join(OPERATIONS)}")
            formats[operation] |= _listed(test, "formats")
    joined = {operation: " ".join(sorted(pairs)) for operation, pairs in sorted(formats.items())}
    return Result(architecture, device, len(passed), len(tests) - len(passed), joined)


def gpu_of(results: Path) -> tuple[str, str]:
    """The architecture and name of the GPU that a bundle ran on."""
    device = json.loads((results / "device.json").read_text())
    return "sm_" + device["compute_capability"].replace(".", ""), device["name"]


def read_bundle(results: Path, program: str) -> list[Result]:
    architecture, device = gpu_of(results)
    found = []
    for line in (results / "summary.txt").read_text().splitlines():
        verdict, mode, path, _ = line.split()
        build, _, ran = path.partition("/")
        if ran == program and verdict != "PASSED":
            raise ValueError(f"{results}: {path} failed")
        if ran == program and mode == "plain":
            # Ampere's PTX on a later GPU is not a run of either architecture's machine code.
            code = {"default": architecture, "sm80_ptx": "compute_80"}[build]
            found.append(read_gtest(results / f"plain/{path}.xml", code, device))
    return found


def read_audit(report: str) -> list[Result]:
    audit = json.loads(report)
    if not audit["passed"]:
        raise ValueError("the fat build failed its audit")
    return [Result(name, None, len(a["kernels"])) for name, a in audit["architectures"].items()]
