"""Each page's Python blocks run, one after another."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/transformers.md"])
def test_page(page):
    blocks = re.findall(r"^```python\n(.*?)^```", Path(page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    names = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, page, "exec"), names)
