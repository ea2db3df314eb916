"""From made-up reports to the matrices."""

import dataclasses
import json

import pytest

from tools.receipts.matrices import CODEC_TABLE
from tools.receipts.receipt import Receipt, Sources, read_receipts
from tools.receipts.receipts import main
from tools.receipts.reports import read_audit
from tools.receipts.vllm_runs import PLUGIN, plugin_digest

TABLE = """\
constexpr auto kCodecTable = std::to_array<Row>({
    {"wide", Family::kWide},  // {"retired"},
    {"keys4", Family::kCodes, Sides::kKeys, {0.5}},
    {"values4", Family::kCodes, Sides::kValues},
});
constexpr auto kPresetTable = std::to_array<Preset>({{"small", "keys4", "values4"}});
"""


def case(operations, formats, result="completed", body=""):
    return f"""<testcase classname="Suite" name="Case" result="{result}">{body}<properties>
      <property name="operations" value="{operations}"/><property name="formats" value="{formats}"/>
    </properties></testcase>"""


PASSING = case("store,decode", "wide/wide,keys4/wide") + case("merge", "")


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / CODEC_TABLE).parent.mkdir(parents=True)
    (tmp_path / CODEC_TABLE).write_text(TABLE)
    (tmp_path / "kernel.cu").write_text("int f() { return 1; }")
    (tmp_path / "results").mkdir()
    (tmp_path / "specs").mkdir()
    stamp = {"tests/backend": dataclasses.asdict(Sources.of(tmp_path, ["kernel.cu"]))}
    (tmp_path / "results/sources.json").write_text(json.dumps(stamp))
    monkeypatch.setenv("BUILD_WORKSPACE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", str(tmp_path))
    return tmp_path


def import_run(root, cases=PASSING, build="default", verdict="PASSED"):
    results, program = root / "results", f"{build}/tests/backend/cuda_test"
    (results / "device.json").write_text('{"name": "Test GPU", "compute_capability": "9.0"}')
    (results / "summary.txt").write_text(f"{verdict} plain {program} 1s\n")
    report = results / f"plain/{program}.xml"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    return main(["--gpu-results=results"])


def record_fat_build(root):
    architectures = {name: {"kernels": [{}, {}]} for name in ("sm_80", "sm_90a")}
    results = read_audit(json.dumps({"passed": True, "architectures": architectures}))
    receipt = Receipt("//src/cuda", "cuda", results, Sources.of(root, ["kernel.cu"]))
    receipt.write(root / "specs/receipts/fat.json")


def matrix(root, name):
    return (root / f"specs/{name}-matrix.md").read_text()


def test_only_what_ran_is_executed(root):
    assert import_run(root, PASSING + case("load", "wide/wide", result="skipped")) == 0
    cpu, cuda = matrix(root, "format").split("## CUDA")
    assert "| keys4 | all | none | none | none | none |" in cpu
    assert "| keys4 | wide | executed | compiled | executed | compiled |" in cuda
    assert "| wide | wide | executed | compiled | executed | compiled |" in cuda
    assert "| wide | values4 | compiled | compiled | compiled | compiled |" in cuda
    assert "reads no cache: executed" in cuda
    row = "| //tests/backend:cuda_test | sm_90 | Test GPU | 2 | 1 | executed |"
    assert row in matrix(root, "architecture")


def test_codecs_and_their_sides_come_from_the_table(root):
    import_run(root)
    assert "The value codecs are wide, values4." in matrix(root, "format")
    assert "| values4 | all |" not in matrix(root, "format")
    assert "small" not in matrix(root, "format")


def test_a_run_marks_its_own_architecture_alone(root):
    record_fat_build(root)
    import_run(root)
    assert "| sm_80 | compiled | none |\n| sm_90a | compiled | executed |\n\n" in (
        matrix(root, "architecture")
    )


def test_ptx_on_a_later_gpu_is_neither_architecture(root):
    record_fat_build(root)
    import_run(root, build="sm80_ptx")
    assert (
        "| sm_80 | compiled | none |\n| sm_90a | compiled | none |\n"
        "| compute_80 | none | executed |"
    ) in matrix(root, "architecture")


@pytest.mark.parametrize(
    ("kernel", "status"),
    [("// Why.\nint f() {\n  return 1;\n}\n", "executed"), ("int f() { return 2; }", "stale")],
)
def test_edit_made_after_the_bundle_was_built(root, kernel, status):
    (root / "kernel.cu").write_text(kernel)
    import_run(root)
    assert f"| sm_90 | none | {status} |" in matrix(root, "architecture")
    assert f"reads no cache: {status}" in matrix(root, "format")
    assert ("| wide | wide | executed |" in matrix(root, "format")) == (status == "executed")


def test_deleted_source_is_stale(root):
    (root / "kernel.cu").unlink()
    import_run(root)
    assert "| sm_90 | none | stale |" in matrix(root, "architecture")


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ({"verdict": "FAILED"}, "default/tests/backend/cuda_test failed"),
        ({"cases": case("store", "wide/wide", body="<failure/>")}, "Suite.Case failed"),
        ({"cases": case("store", "wide/wide", result="skipped")}, "no test ran"),
        ({"cases": case("stores", "wide/wide")}, "stores is not one of store, load"),
    ],
)
def test_bad_run_withdraws_the_earlier_receipt(root, capsys, run, message):
    assert import_run(root) == 0
    assert import_run(root, **run) == 1
    assert message in capsys.readouterr().err
    assert read_receipts(root) == []
    assert "| wide | wide | executed" not in matrix(root, "format")


def test_results_of_unknown_sources_are_refused(root, capsys):
    (root / "results/sources.json").unlink()
    assert import_run(root) == 1
    assert "has no sources.json" in capsys.readouterr().err


def test_failed_audit_is_no_receipt():
    with pytest.raises(ValueError, match="failed its audit"):
        read_audit('{"passed": false, "architectures": {}}')


BAZEL = """\
#!/bin/sh
case "$*" in
  query*) printf '%s\\n' //:kernel.cu //src/cpu:a.cc //src/cuda:b.cu @absl//:status.h ;;
  info*) echo "$PWD/logs" ;;
  *fat_audit*) echo '{"passed": true, "architectures": {"sm_80": {"kernels": [{}]}}}' ;;
  *gpu_bundle*) mkdir -p dist/gpu ;;
esac
"""


@pytest.fixture
def workspace(root):
    files = {"tools/bazel": BAZEL, "src/cpu/a.cc": "int a;", "src/cuda/b.cu": "int b;"}
    for suite in ("backend", "parity"):
        files[f"logs/tests/{suite}/cpu_test/test.xml"] = f"<testsuites>{PASSING}</testsuites>"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    (root / "tools/bazel").chmod(0o755)
    return root


def test_one_command_refreshes_and_each_back_end_hashes_its_own_sources(workspace):
    assert main([]) == 0
    assert {receipt.target: receipt.sources.files for receipt in read_receipts(workspace)} == {
        "//tests/backend:cpu_test": ["kernel.cu", "src/cpu/a.cc"],
        "//tests/parity:cpu_test": ["kernel.cu", "src/cpu/a.cc"],
        "//src/cuda": ["kernel.cu", "src/cuda/b.cu"],
    }
    assert "| sm_80 | compiled | none |" in matrix(workspace, "architecture")


def test_bundle_carries_the_hash_of_its_sources(workspace):
    assert main(["bundle"]) == 0
    (workspace / "dist/gpu/results/sources.json").replace(workspace / "results/sources.json")
    (workspace / "src/cuda/b.cu").write_text("int c;")
    assert import_run(workspace) == 0
    assert "| sm_90 | none | stale |" in matrix(workspace, "architecture")


@pytest.fixture
def plugin(root):
    (root / PLUGIN).mkdir(parents=True)
    (root / PLUGIN / "attention.py").write_text("x = 1\n")
    return root / PLUGIN


def vllm_case(plugin, version="0.36.0", body="", **shown):
    facts = {"vllm": version, "backend": "cpu", "device": "CPU", "plugin": plugin_digest(plugin)}
    properties = "".join(f'<property name="{n}" value="{v}"/>' for n, v in (facts | shown).items())
    return f'<testcase name="case">{body}<properties>{properties}</properties></testcase>'


def import_vllm(root, *cases):
    (root / "report.xml").write_text(f"<testsuite>{''.join(cases)}</testsuite>")
    return main(["--vllm-reports", "report.xml"])


def test_a_vllm_feature_is_marked_only_where_a_test_showed_it(root, plugin):
    cases = [vllm_case(plugin, engine="sinks"), vllm_case(plugin, layer="sinks")]
    cases += [vllm_case(plugin, "0.32.0", layer="alibi")]
    assert import_vllm(root, *cases, vllm_case(plugin, body="<skipped/>", engine="sleep")) == 0
    rows = ["|  | CPU, 0.32.0 | CPU, 0.36.0 |", "| Tests passed | 1 | 2 |"]
    rows += [
        "| Sinks | none | engine |",
        "| ALiBi | layer | none |",
        "| Sleep mode | none | none |",
    ]
    assert set(rows) <= set(matrix(root, "vllm").splitlines())

    (plugin / "attention.py").write_text("x = 2\n")
    assert import_vllm(root, vllm_case(plugin, engine="sinks")) == 0
    assert "| Sinks | none | engine |\n| ALiBi | stale | none |" in matrix(root, "vllm")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": "<failure/>"}, "case failed"),
        ({"body": "<skipped/>"}, "no test ran"),
        ({"engine": "teleportation"}, "teleportation is not one of"),
    ],
)
def test_a_bad_vllm_report_writes_no_receipt(root, plugin, capsys, fault, message):
    assert import_vllm(root, vllm_case(plugin, **fault)) == 1
    assert message in capsys.readouterr().err and "0.36.0" not in matrix(root, "vllm")


def test_a_report_of_an_earlier_plugin_is_refused(root, plugin, capsys):
    case = vllm_case(plugin)
    (plugin / "attention.py").write_text("x = 2\n")
    assert import_vllm(root, case) == 1
    assert "did not run the present" in capsys.readouterr().err
