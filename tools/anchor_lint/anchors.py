"""Checks declarations against the lock and, where one is given, an upstream tree."""

import dataclasses
from collections.abc import Collection, Mapping

from tools.anchor_lint.declarations import Anchor
from tools.anchor_lint.lock import LOCK, Entry, read_lock, render_lock
from tools.anchor_lint.project import Edit, Problem, Project
from tools.anchor_lint.upstream import Tree, WrongAnchorError


class AnchorCheck:
    def __init__(
        self,
        project: Project,
        anchors: Mapping[str, Anchor],
        trees: Mapping[str, Tree],
        accepted: Collection[str],
    ) -> None:
        self._project = project
        self._accepted = accepted
        self._locked = read_lock(project.root)
        self._wanted = {name: entry for name, entry in self._locked.items() if name in anchors}
        self.problems: list[Problem] = []

        at_pin = {
            name: self._is_at_pin(tree, [a for a in anchors.values() if a.upstream == name])
            for name, tree in trees.items()
        }
        for anchor in anchors.values():
            try:
                if at_pin.get(anchor.upstream):
                    self._lock(anchor, trees[anchor.upstream])
                elif self._check_offline(anchor) and anchor.upstream in trees:
                    self._report_drift(anchor, trees[anchor.upstream])
            except WrongAnchorError as error:
                self.problems.append(anchor.problem(str(error)))
        self._check_lock_file()

    def _is_at_pin(self, tree: Tree, anchors: list[Anchor]) -> bool:
        """A tree is taken for the pin unless its commit or a locked blob says otherwise."""
        commit = tree.commit()
        for anchor in anchors:
            if commit not in (None, anchor.pin):
                return False
            entry = self._locked.get(anchor.id)
            if entry and entry.pin == anchor.pin and tree.blob(entry.path) != entry.blob:
                return False
        return True

    def _check_offline(self, anchor: Anchor) -> bool:
        entry = self._locked.get(anchor.id)
        if entry is None:
            fault = "is not in the lock"
        elif entry.pin != anchor.pin:
            fault = f"was locked at {entry.pin[:12]}, but the pin is {anchor.pin[:12]}"
        elif entry.declaration != anchor.digest:
            fault = f"was edited since it was locked at lines {entry.lines} of `{entry.definition}`"
        else:
            return True
        remedy = f"run with --fix --upstream {anchor.upstream}=DIR, a tree at the pin"
        self.problems.append(anchor.problem(f"{fault}; {remedy}"))
        return False

    def _report_drift(self, anchor: Anchor, tree: Tree) -> None:
        lines = tree.relocate(anchor, self._locked[anchor.id])
        if lines != anchor.lines:
            drift = f"moved to {lines}" if lines else _changed(anchor, tree)
            self.problems.append(anchor.problem(f"away from the pin, {anchor.location} {drift}"))

    def _lock(self, anchor: Anchor, tree: Tree) -> None:
        entry = self._locked.get(anchor.id)
        if entry and entry.pin != anchor.pin:
            anchor = self._follow_pin(anchor, entry, tree)
        self._wanted[anchor.id] = tree.resolve(anchor)

    def _follow_pin(self, anchor: Anchor, entry: Entry, tree: Tree) -> Anchor:
        lines = tree.relocate(anchor, entry)
        if lines is None:
            if anchor.id not in self._accepted:
                raise WrongAnchorError(
                    f"{anchor.location} {_changed(anchor, tree)}. "
                    f"Review it, then pass --accept {anchor.id}"
                )
            # An anchor on a whole definition stays on it. Any other range is the reviewer's to set.
            whole = entry.lines == entry.span and entry.declaration == anchor.digest
            lines = tree.definitions(anchor)[0].lines if whole else anchor.lines
        if lines != anchor.lines:
            move = anchor.move_to(lines, self._project)
            self.problems.append(anchor.problem(f"{anchor.location} moved to {lines}", move))
        return dataclasses.replace(anchor, lines=lines)

    def _check_lock_file(self) -> None:
        names = self._locked.keys() | self._wanted.keys()
        if stale := sorted(n for n in names if self._locked.get(n) != self._wanted.get(n)):
            rewrite = Edit(LOCK, 0, None, render_lock(self._wanted))
            self.problems.append(Problem(LOCK, 1, f"out of date for {', '.join(stale)}", rewrite))


def _changed(anchor: Anchor, tree: Tree) -> str:
    return f"has changed; `{anchor.symbol}` is now at {tree.definitions(anchor)[0].lines}"
