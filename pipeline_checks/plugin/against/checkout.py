"""A copy of the files at a git ref. It writes nothing to the repository."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path


class GitError(Exception):
    pass


@dataclass(frozen=True)
class Checkout:
    repository: Path
    scratch: Path
    """A temporary folder. It holds the copy, and whatever the other process writes."""
    label: str

    @property
    def tree(self) -> Path:
        return self.scratch / "tree" / self.repository.name

    def own_files(self) -> list[str]:
        """The working tree's files, but for ignored ones and those in submodules."""
        listed = _git(self.repository, "ls-files", "-z", "-co", "--exclude-standard")
        return [name for name in listed.split("\0") if name]


def export(start: Path, ref: str, scratch: Path) -> Checkout:
    try:
        repository = Path(_git(start, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise GitError(f"{start} is not in a git working tree ({error})") from None
    commit = _resolve(repository, ref)
    checkout = Checkout(repository, scratch, f"{ref} ({commit[:7]})")
    checkout.tree.mkdir(parents=True)
    # An index of our own: `git worktree` would write to .git, and `git archive` drops files.
    index = {"GIT_INDEX_FILE": str(scratch / "index")}
    whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
    _git(repository, *whole, "read-tree", commit, **index)
    _git(repository, *whole, "checkout-index", "-a", f"--prefix={checkout.tree}/", **index)
    return checkout


def _resolve(repository: Path, ref: str) -> str:
    try:
        return _git(repository, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        shallow = _git(repository, "rev-parse", "--is-shallow-repository") == "true"
    if shallow:
        raise GitError(
            f"{ref!r} is not in this shallow clone. Fetch it first: "
            "git fetch --unshallow, or fetch-depth: 0 in actions/checkout"
        )
    raise GitError(f"git knows no commit {ref!r}. Pass a branch, tag or hash such as origin/main")


def _git(folder: Path, *arguments: str, **environment: str) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise GitError("git is not installed") from None
    if done.returncode:
        raise GitError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout).removesuffix("\n")
