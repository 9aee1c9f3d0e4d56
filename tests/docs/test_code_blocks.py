"""Runs the Python blocks of each page, in order, as one script in an empty folder.

A block that needs the reader's own files says so in its first line. It is only compiled.
"""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
NEEDS_FILES = "# With your own files"
BLOCK = re.compile(r"^( *)```py(?:thon)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def script_of(text, name):
    """Each line of code keeps its number, so a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(text):
        code, start = textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        compile("\n" * start + code, name, "exec")
        if not code.startswith(NEEDS_FILES):
            script += "\n" * (start - script.count("\n")) + code
    return script


PAGES = [
    page
    for page in [
        ROOT / "README.md",
        ROOT / "CONTRIBUTING.md",
        *sorted((ROOT / "docs").glob("*.md")),
    ]
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_run(page, tmp_path):
    script = tmp_path / f"{page.stem}.md.py"
    script.write_text(script_of(page.read_text(encoding="utf-8"), page.name), encoding="utf-8")
    command = [sys.executable, "-m", "dragonlite", "run", script.name]  # for `import caffe`
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def test_a_marked_block_is_left_out_but_must_be_python():
    page = "```python\na = 1\n```\n```python\n{}:\n{}\n```\n\n  ```py\n  b = 2\n  ```\n"
    lines = script_of(page.format(NEEDS_FILES, "load()"), "page").splitlines()
    assert {n: line for n, line in enumerate(lines, 1) if line} == {2: "a = 1", 10: "b = 2"}
    with pytest.raises(SyntaxError):
        script_of(page.format(NEEDS_FILES, "load("), "page")
