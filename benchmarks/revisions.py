"""Another git revision of splitstep, built so that a benchmark can run it beside this one."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
RELEASE = "06c2314"  # The latest release.


def installed(revision: str) -> Path:
    """A folder for `PYTHONPATH` that holds the revision's package. pip checks it out and builds it once."""
    git = ["git", "-C", str(ROOT), "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
    commit = subprocess.run(git, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    folder = ROOT / "build/revisions" / commit
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, f"git+{ROOT.as_uri()}@{commit}"], check=True)
    return folder
