"""The manual's examples, for tests to run."""

import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def code_blocks(page, heading="", language=r"\w*"):
    """The fenced blocks of a page, from a heading on."""
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text[text.index(heading) :], re.DOTALL)
