"""The sources of an earlier release, from the checkout's own history."""

import functools
import shutil
import tempfile
from pathlib import Path

from .machine import CHECKOUT, HOME, LabError, install, run

SUPPLIED_SOURCE = "deploy/image/source"


def _git(*arguments: str, check: bool = True) -> str:
    # The lab runs as root, and git distrusts a repository that another user owns.
    return run("git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT, *arguments, check=check)


@functools.cache
def unpack(release: str) -> Path:
    """Returns a folder, named after the commit's hash, that holds the files of a commit or a tag."""
    install(git="git")
    commit = _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{release}^{{commit}}", check=False)
    if not commit:
        raise LabError(f"the checkout has no commit {release!r}; a shallow clone needs `git fetch --unshallow`")
    root = HOME / "releases" / commit
    if root.exists():
        return root
    root.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        archive, draft = Path(scratch, "files.tar"), Path(scratch, "files")
        _git("-c", "tar.umask=022", "archive", f"--output={archive}", commit)
        draft.mkdir()
        run("tar", "-xf", archive, "-C", draft)
        # Ceph's tarball, if the user has supplied it, is in no commit.
        shutil.copytree(CHECKOUT / SUPPLIED_SOURCE, draft / SUPPLIED_SOURCE, dirs_exist_ok=True)
        try:
            draft.rename(root)
        except OSError:
            if not root.exists():  # Otherwise another lab was quicker.
                raise
    return root
