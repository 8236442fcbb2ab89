"""A copy of the files at a git ref. It changes neither the working tree nor git's index."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pipeline_checks.plugin.against import links

_SUBMODULE = "160000 "  # git's mode for one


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
    _copy(repository, commit, checkout.tree, scratch / "index")
    return checkout


def _copy(repository: Path, commit: str, tree: Path, index: Path) -> None:
    tree.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    # An index of our own: `git worktree` would write to .git, and `git archive` drops files.
    own = {"GIT_INDEX_FILE": str(index)}
    whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
    _git(repository, *whole, "read-tree", commit, **own)
    _git(repository, *whole, "checkout-index", "-a", f"--prefix={tree}/", **own)
    for entry in _git(repository, "ls-files", "-z", "--stage", **own).split("\0"):
        details, _, name = entry.partition("\t")
        if details.startswith(_SUBMODULE) and (repository / name / ".git").exists():
            try:
                _copy(repository / name, details.split()[1], tree / name, index)
            except GitError:  # that commit has not been fetched, so the present one stands in
                shutil.rmtree(tree / name)
                (tree / name).symlink_to(repository / name)
    _link_ignored(repository, tree)


def _link_ignored(repository: Path, tree: Path) -> None:
    """Data that git ignores is found at the ref as it is here."""
    ignored = _git(repository, "ls-files", "-z", "-oi", "--exclude-standard", "--directory")
    links.link(
        (tree / name, repository / name)
        for name in map(Path, filter(None, ignored.split("\0")))
        if name.name not in links.CACHES
        and name.suffix != ".pyc"
        and not os.path.lexists(tree / name)
        and (tree / name).parent.resolve().is_relative_to(tree)
        and not tree.is_relative_to(repository / name)
    )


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
