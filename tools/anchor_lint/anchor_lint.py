"""Checks that specs, code and generated documents agree with each other and with upstream."""

import argparse
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from itertools import zip_longest
from pathlib import Path

from tools.anchor_lint.anchors import AnchorCheck
from tools.anchor_lint.citations import check_citations
from tools.anchor_lint.declarations import UPSTREAMS, Declarations
from tools.anchor_lint.project import Edit, Problem, Project, apply_edits
from tools.anchor_lint.upstream import Tree
from tools.receipts.matrices import render_matrices

# A moved anchor changes its citations, which change nothing further.
_FIX_ROUNDS = 2


def _check_matrices(project: Project) -> Iterator[Problem]:
    for path, text in render_matrices(project.root).items():
        committed = project.files.get(path, b"").decode()
        pairs = zip_longest(committed.split("\n"), text.split("\n"), fillvalue="(nothing)")
        for line, (found, implied) in enumerate(pairs, 1):
            if found != implied:
                message = f"says `{found}`, but the receipts and sources imply `{implied}`"
                yield Problem(path, line, message, Edit(path, 0, None, text))
                break


def lint(root: Path, trees: Mapping[str, Tree], accepted: Collection[str]) -> list[Problem]:
    project = Project(root)
    if UPSTREAMS not in project.files:
        raise ValueError(f"{root} has no {UPSTREAMS}; give the project's folder as --root")
    declarations = Declarations(project)
    # Later checks would take a faulty declaration for a missing one.
    if declarations.problems:
        return declarations.problems
    if unknown := trees.keys() - declarations.pins.keys():
        raise ValueError(f"unknown upstream {min(unknown)}; use {' or '.join(declarations.pins)}")
    if unknown := set(accepted) - declarations.anchors.keys():
        raise ValueError(f"--accept: unknown anchor {min(unknown)}")
    return [
        *AnchorCheck(project, declarations.anchors, trees, accepted).problems,
        *check_citations(project, declarations.anchors, trees),
        *_check_matrices(project),
    ]


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="anchor_lint", description=__doc__)
    parser.add_argument(
        "--root",
        default=os.environ.get("BUILD_WORKSPACE_DIRECTORY", "."),
        metavar="DIR",
        help="the project (default: this workspace)",
    )
    parser.add_argument(
        "--upstream",
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="also find each anchor in this Git checkout or unpacked release",
    )
    parser.add_argument("--fix", action="store_true", help="mend the problems marked [--fix]")
    parser.add_argument(
        "--accept",
        action="append",
        default=[],
        metavar="ID",
        help="after a pin bump, take this anchor's changed code as reviewed",
    )
    args = parser.parse_args(argv)
    if not all("=" in upstream for upstream in args.upstream):
        parser.error("--upstream takes NAME=DIR")
    return args


def main(argv: list[str]) -> int:
    args = _parse_arguments(argv)
    here = Path(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    root = here / args.root
    try:
        folders = dict(upstream.split("=", 1) for upstream in args.upstream)
        trees = {name: Tree(here / Path(folder).expanduser()) for name, folder in folders.items()}
        for _ in range(_FIX_ROUNDS if args.fix else 0):
            apply_edits(root, (p.fix for p in lint(root, trees, args.accept) if p.fix))
        problems = lint(root, trees, args.accept)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        print(f"anchor_lint: {error}", file=sys.stderr)
        return 2
    for problem in problems:
        print(problem)
    if any(problem.fix for problem in problems):
        print("Run again with --fix to mend the problems so marked.", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
