"""Runs tests/windows on the installed wheel: `python -m scripts.test_windows`. Arguments go to pytest."""

import shutil
import sys
import tempfile
from pathlib import Path

from scripts.windows_python import ROOT, installed_in


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="trtbisect café ", ignore_cleanup_errors=True) as name:
        python = installed_in(folder := Path(name))
        for part in ("models", "examples/programs", "tests/windows"):
            shutil.copytree(ROOT / part, folder / Path(part).name, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / "pytest.ini").write_text("[pytest]\ntestpaths = windows\nmarkers = short: also in CI\n")
        return python.run(["-m", "pytest", "--basetemp=work", *sys.argv[1:]], folder)[0]


if __name__ == "__main__":
    sys.exit(main())
