"""Set up `.venv` beside this file if need be, then run the example or the tests. Needs only Python and pip.

python run.py example
python run.py test [pytest's arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# What each job installs, and what it runs.
JOBS = {
    "example": (".", ["docs/examples/first_fit.py"]),
    "test": (".[test]", ["-m", "pytest", "-n", "2", "-m", "not docs and not exhaustive"]),
}


def python(*arguments):
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def install(job, requirement):
    """Do nothing if this job's packages were installed from the present `pyproject.toml`."""
    stamp, project = ENVIRONMENT / f"installed-{job}", (ROOT / "pyproject.toml").read_bytes()
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    elif stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing into {ENVIRONMENT}. This takes a minute or two, once.", file=sys.stderr)
    python("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", requirement)
    stamp.write_bytes(project)


def main(job=None, *arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("jaxmv needs Python 3.11 or later.")
    if job not in JOBS:
        sys.exit(__doc__)
    requirement, command = JOBS[job]
    install(job, requirement)
    python(*command, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
