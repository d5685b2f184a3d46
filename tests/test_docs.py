"""Runs the manual's examples. The Python blocks of one page make one script, run on the default device."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    """The page with all but its Python blanked out, so that a traceback gives the page's own line numbers."""
    lines, is_python = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if is_python and not is_fence else "")
        if is_fence:
            is_python = line == "```python"
    return "\n".join(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p).strip()], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"  # a real file, since kernels are compiled from their source
    script.write_text(script_of(page), encoding="utf-8")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr  # of a fault that no wait raised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_repository_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^:#)]*)#?([^:)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
