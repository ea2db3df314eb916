from pathlib import Path

from tools.anchor_lint.anchor_lint import main
from tools.anchor_lint.declarations import UPSTREAMS


def test_this_project_passes():
    checkout = Path(UPSTREAMS).resolve().parents[1]
    assert main(["--root", str(checkout)]) == 0, "see tools/bazel run //tools/anchor_lint -- --help"
