"""The code of the README, the manual and the examples runs, as a reader would run it: each in a fresh process."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import jaxmv as mv

pytestmark = pytest.mark.docs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NEEDS_TORCH = [pytest.mark.torch, pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")]


def scripts():
    """A page's blocks make one script, with the page's line numbers. A PyTorch block is a script by itself."""
    for page in PAGES:
        text, script = page.read_text(encoding="utf-8"), ""
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(1))
            if "import torch" in block[1]:
                yield pytest.param("\n" * line + block[1], id=f"{page.name}:{line}", marks=NEEDS_TORCH)
            else:
                script += "\n" * (line - script.count("\n")) + block[1]
        if script:
            yield pytest.param(script, id=page.name)
    for example in sorted(ROOT.glob("docs/examples/*.py")):
        script = example.read_text(encoding="utf-8")
        yield pytest.param(script, id=example.name, marks=NEEDS_TORCH if "import torch" in script else [])


@pytest.mark.parametrize("script", list(scripts()))
def test_code_runs_without_warnings(script, tmp_path):
    (tmp_path / "script.py").write_text(script, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-W", "error", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg", "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_are_short(page):
    assert all(block.count("\n") <= 15 for block in BLOCK.findall(page.read_text(encoding="utf-8")))


def test_readme_links_exist_and_reach_every_page():
    links = re.findall(r"\]\((?!http)([^)#]+)", PAGES[0].read_text(encoding="utf-8"))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert set(PAGES[1:]) - {ROOT / link for link in links} == {ROOT / "docs/index.md"}


def test_api_page_has_every_public_name():
    listed = re.findall(r"^::: jaxmv\.(\w+)$", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(listed) == dir(mv)
