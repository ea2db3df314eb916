"""Every rule, on a made-up project and a made-up upstream."""

import re
import subprocess

import pytest

from tools.anchor_lint.anchor_lint import main
from tools.receipts.receipt import Receipt, Result, Sources

PIN, NEXT_PIN = "a" * 40, "b" * 40
UPSTREAM = "up/lib/widen.cuh"
ANCHORS = "ours/specs/anchors/codec.toml"
SPEC = "ours/specs/codec.md"
CODE = "ours/src/codec.h"
MATRIX = "ours/specs/architecture-matrix.md"

FILES = {
    UPSTREAM: """\
#ifdef WITH_BYTES
#include <bytes.h>
#endif

enum class Kind { kPlain, kByte };

template <typename To, typename From>
__device__ To widen(From x, float gain) {
  return x;
}

template <>
__device__ short widen<short, char>(char x, float gain) {
  return x * gain;
}

template <>
__device__ float widen<float, char>(char x, float gain) {
  const float wide = x;  // No rounding.
  return wide * gain;
}
""",
    "ours/specs/upstreams.toml": f'[lib]\npin = "{PIN}"\n',
    ANCHORS: """\
[kind]
upstream = "lib"
path = "lib/widen.cuh"
symbol = "Kind"
lines = "5-5"
contains = ["kByte"]
claim = "There are two kinds."

[read]
upstream = "lib"
path = "lib/widen.cuh"
symbol = "widen<float, char>"
lines = "17-21"
contains = ["* gain"]
claim = "A read multiplies."
""",
    SPEC: "oracle[kind], oracle[read].\n\ncode[Read]\n",
    CODE: "// oracle[read]\nfloat Read(char x) {\n  return x;\n}\n",
    "ours/src/format/codec_table.h": 'constexpr Row kCodecTable[] = {{"plain"}};\n',
}


class World:
    def __init__(self, root, capsys):
        self.root, self.capsys = root, capsys
        self.upstream = f"--upstream=lib={root}/up"

    def read(self, path):
        return (self.root / path).read_text()

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def replace(self, path, old, new):
        assert old in self.read(path)
        self.write(path, self.read(path).replace(old, new))

    def bump_pin(self):
        self.replace("ours/specs/upstreams.toml", PIN, NEXT_PIN)

    def lint(self, *flags):
        status = main([f"--root={self.root}/ours", *flags])
        report = self.capsys.readouterr().out
        assert status == (1 if report else 0)
        assert all(re.match(r"[\w./-]+:\d+: ", line) for line in report.splitlines())
        return report


@pytest.fixture
def world(tmp_path, capsys):
    world = World(tmp_path, capsys)
    for path, text in FILES.items():
        world.write(path, text)
    assert world.lint("--fix", world.upstream) == ""
    return world


def test_fix_completes_citations_and_then_no_tree_is_needed(world):
    assert world.read(CODE).startswith("// oracle[read]: widen.cuh:17-21\n")
    assert "oracle[kind]: widen.cuh:5-5, " in world.read(SPEC)
    assert "code[Read]: src/codec.h:2-4" in world.read(SPEC)
    assert world.lint() == ""


def test_the_lock_holds_no_upstream_code(world):
    assert not re.search("gain|kByte|return", world.read("ours/specs/anchors.lock.json"))


def test_range_that_straddles_two_other_templates(world):
    world.replace(ANCHORS, "17-21", "8-12")
    assert (
        "specs/anchors/codec.toml:9: read: widen.cuh:8-12 holds `widen` (7-10) and "
        "`widen<short, char>` (12-15); `widen<float, char>` is at 17-21"
    ) in world.lint(world.upstream)


def test_range_that_is_an_include_guard(world):
    world.replace(ANCHORS, "5-5", "1-3")
    assert (
        "widen.cuh:1-3 holds no definition, only `#ifdef WITH_BYTES`, `#include <bytes.h>`, "
        "`#endif`; `Kind` is at 5-5"
    ) in world.lint(world.upstream)


def test_one_correction_mends_seven_copies(world):
    copies = [f"ours/src/copy{i}.cc" for i in range(7)]
    for path in copies:
        world.write(path, "int x;  // oracle[read]: widen.cuh:8-12\n")
    world.replace(ANCHORS, "17-21", "8-12")
    assert "is at 17-21" in world.lint("--fix", world.upstream)

    world.replace(ANCHORS, "8-12", "17-21")
    assert world.lint(world.upstream).count("which holds `widen` (7-10)") == 7 + 2
    assert world.lint("--fix") == ""
    assert {world.read(path) for path in copies} == {"int x;  // oracle[read]: widen.cuh:17-21\n"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* gain", "/ gain", "does not contain `/ gain`"),
        ("* gain", "No rounding", "does not contain `No rounding`"),
        ("<float, char>", "<int, char>", "lines 17-21 hold `widen<float, char>` (17-21)"),
        ("lib/widen.cuh", "old/widen.cuh", "there is lib/widen.cuh"),
    ],
)
def test_declaration_that_upstream_contradicts(world, old, new, message):
    world.replace(ANCHORS, old, new)
    assert "read: was edited since it was locked" in world.lint("--fix")
    assert message in world.lint("--fix", world.upstream)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('claim = "A read multiplies."', "", ":9: read: `claim` must be a non-empty string"),
        ('["kByte"]', "[]", "`contains` must be a non-empty list"),
        ("17-21", "21-17", "`lines` must be an ascending range"),
        ('"lib"', '"other"', "unknown upstream `other`"),
        (".cuh", ".rs", "`path` must end in"),
        ("[read]", '[read]\nnote = "x"', "unknown field `note`"),
        ("[read]", "[Read]", "`Read` must be a [lower-case-id] table"),
        ("[read]", "[read", "codec.toml:9: "),
    ],
)
def test_malformed_declaration(world, old, new, message):
    world.replace(ANCHORS, old, new)
    assert message in world.lint()


def test_id_declared_twice(world):
    world.write("ours/specs/anchors/other.toml", FILES[ANCHORS])
    assert "read: already declared at specs/anchors/codec.toml:9" in world.lint()


def test_pin_that_is_not_a_commit(world):
    world.replace("ours/specs/upstreams.toml", PIN, "main")
    assert "40 hex digits" in world.lint()


def test_anchor_that_was_never_locked(world):
    (world.root / "ours/specs/anchors.lock.json").unlink()
    assert "read: is not in the lock" in world.lint("--fix")


def test_lock_entry_without_an_anchor(world):
    world.write(ANCHORS, FILES[ANCHORS].split("\n\n")[1])
    world.replace(SPEC, "oracle[kind]: widen.cuh:5-5", "")
    assert "out of date for kind" in world.lint()
    assert world.lint("--fix") == ""


def test_lock_edited_by_hand(world):
    world.replace("ours/specs/anchors.lock.json", '"span": "17-21"', '"span": "1-21"')
    assert "out of date for read" in world.lint(world.upstream)


def test_unknown_id(world):
    world.replace(CODE, "[read]", "[reads]")
    assert "src/codec.h:1: unknown anchor `reads`; did you mean `read`?" in world.lint()


def test_id_that_no_spec_cites(world):
    world.replace(SPEC, "oracle[read]: widen.cuh:17-21", "")
    assert "read: unused" in world.lint()


@pytest.mark.parametrize(
    ("path", "text", "advice"),
    [
        ("ours/src/a.cc", "\n// As in widen.cuh:17-21.\n", "oracle[id]"),
        ("ours/tools/a.py", '\n"""As in lib/store.py:7."""\n', "oracle[id]"),
        ("ours/README.md", "\n[x](https://example.org/lib/widen.cuh#L17-L21)\n", "oracle[id]"),
        ("ours/docs/a.md", "\nSee `src/codec.h:2`.\n", "code[Symbol]"),
    ],
)
def test_raw_reference(world, path, text, advice):
    world.write(path, text)
    report = world.lint()
    assert f"{path.removeprefix('ours/')}:2: nothing checks the raw reference" in report
    assert advice in report


def test_strings_and_fenced_examples_are_not_references(world):
    world.write("ours/src/a.cc", 'auto s = "widen.cuh:3 oracle[none]";\n')
    world.write("ours/docs/a.md", "```\n// oracle[none]: widen.cuh:3-4\n```\n")
    assert world.lint() == ""


def test_local_symbol_moves_down(world):
    world.replace(CODE, "float Read", "int Other() {\n  return 0;\n}\nfloat Read")
    assert "`Read` is at src/codec.h:5-7; src/codec.h:2-4 holds `Other` (2-4)" in world.lint()
    assert world.lint("--fix") == ""


def test_local_symbol_moves_to_another_file(world):
    (world.root / CODE).rename(world.root / "ours/src/read.h")
    assert world.lint("--fix") == ""
    assert "code[Read]: src/read.h:2-4" in world.read(SPEC)


def test_local_symbol_is_gone(world):
    world.replace(CODE, "Read", "Widen")
    assert "no file has `Read`" in world.lint("--fix")


def test_ambiguous_local_symbol_needs_a_file(world):
    world.write("ours/src/other.h", "int Read();\n")
    world.replace(SPEC, ": src/codec.h:2-4", "")
    assert "src/codec.h:2-4 and src/other.h:1-1" in world.lint("--fix")
    world.replace(SPEC, "code[Read]", "code[Read]: src/other.h")
    assert world.lint("--fix") == ""
    assert "code[Read]: src/other.h:1-1\n" in world.read(SPEC)


def test_pin_bump_needs_a_tree(world):
    world.bump_pin()
    assert "was locked at aaaaaaaaaaaa, but the pin is bbbbbbbbbbbb" in world.lint("--fix")


def test_pin_bump_follows_moved_and_reformatted_code(world):
    world.replace(ANCHORS, "17-21", "19-20")
    assert world.lint("--fix", world.upstream) == ""
    world.replace(UPSTREAM, "enum class", "\n\nenum class")
    world.replace(
        UPSTREAM, "  const float wide = x;  // No rounding.", "  log();\nconst float\nwide=x;"
    )
    world.bump_pin()
    assert "read: widen.cuh:19-20 moved to 22-24" in world.lint(world.upstream)
    assert world.lint("--fix", world.upstream) == ""
    assert "widen.cuh:22-24" in world.read(CODE)
    assert "widen.cuh:7-7" in world.read(SPEC)
    assert world.lint() == ""


def test_pin_bump_stops_at_changed_code_until_it_is_accepted(world):
    world.replace(UPSTREAM, "  return wide * gain;", "  wide += 1;\n  return wide * gain;")
    world.bump_pin()
    assert "has changed; `widen<float, char>` is now at 17-22" in world.lint(
        "--fix", world.upstream
    )
    assert "read: was locked at" in world.lint()
    assert world.lint("--fix", "--accept=read", world.upstream) == ""
    assert "widen.cuh:17-22" in world.read(CODE)


def test_editing_the_range_is_not_acceptance(world):
    world.replace(UPSTREAM, "wide = x", "wide = -x")
    world.bump_pin()
    world.replace(ANCHORS, "17-21", "19-20")
    assert "--accept read" in world.lint("--fix", world.upstream)


def test_another_release_reports_drift_and_changes_nothing(world):
    lock = world.read("ours/specs/anchors.lock.json")
    world.write(UPSTREAM, "\n" + FILES[UPSTREAM].replace("wide = x", "wide = -x"))
    report = world.lint("--fix", "--accept=read", world.upstream)
    assert "kind: away from the pin, widen.cuh:5-5 moved to 6-6" in report
    assert "read: away from the pin, widen.cuh:17-21 has changed" in report
    assert (world.read(ANCHORS), world.read("ours/specs/anchors.lock.json")) == (
        FILES[ANCHORS],
        lock,
    )


def test_checkout_of_another_commit_cannot_be_locked(world):
    git = ["git", "-C", world.root / "up", "-c", "user.name=Test", "-c", "user.email=test@invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    world.bump_pin()
    assert "a tree at the pin" in world.lint("--fix", world.upstream)
    world.replace("ours/specs/upstreams.toml", NEXT_PIN, head)
    assert world.lint("--fix", world.upstream) == ""


@pytest.fixture
def built(world):
    root = world.root / "ours"
    receipt = Receipt(
        "//src", "cuda", [Result("sm_86", None, 3)], Sources.of(root, ["src/codec.h"])
    )
    receipt.write(root / "specs/receipts/fat.json")
    assert world.lint("--fix") == ""
    return world


@pytest.mark.parametrize(
    "claim", ["| sm_86 | uncompiled | none |", "| sm_86 | compiled | executed |"]
)
def test_matrix_that_contradicts_the_receipts(built, claim):
    built.replace(MATRIX, "| sm_86 | compiled | none |", claim)
    assert f"says `{claim}`, but the receipts and sources imply `| sm_86 | compiled | none |`" in (
        built.lint()
    )


def test_stale_receipt_passes_once_the_matrix_says_so(built):
    built.replace(CODE, "return x", "return -x")
    assert "imply `| sm_86 | stale | none |`" in built.lint()
    assert built.lint("--fix") == ""


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--upstream=other=.", "unknown upstream other; use lib"),
        ("--upstream=lib=nowhere", "nowhere is not a directory"),
        ("--accept=none", "unknown anchor none"),
        ("--root=nowhere", "has no specs/upstreams.toml"),
    ],
)
def test_bad_arguments(world, capsys, flag, message):
    assert main([f"--root={world.root}/ours", flag]) == 2
    assert message in capsys.readouterr().err
