"""The code in the README and the docs runs: each page as one script, in an empty folder."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^( *)```python([^\n]*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def script_of(text):
    """The page's Python blocks, each at its own line, so that a traceback points into the page."""
    script = ""
    for block in BLOCK.finditer(text):
        code = textwrap.dedent(block[3])
        if block[2].strip() == "no-run":
            compile(code, "a no-run block", "exec")
        else:
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + code
    return script


def name_of(page):
    return page.name


def case_of(page):
    """Importing a framework takes longer than all the other pages together."""
    heavy = re.search(
        r"\b(import|from) (torch|jax|transformers|accelerate|albumentations)\b", script_of(page.read_text("utf-8"))
    )
    return pytest.param(page, marks=[pytest.mark.slow] * bool(heavy))


def test_blocks_keep_their_lines_and_no_run_blocks_are_left_out():
    page = "Text\n```python\na = 1\n```\n```python no-run\nb = 2\n```\n- Item\n  ```python\n  c = 3\n  ```\n"
    assert script_of(page) == "\n\na = 1\n\n\n\n\n\n\nc = 3\n"


@pytest.mark.parametrize(
    "page", [case_of(page) for page in PAGES if "```python" in page.read_text("utf-8")], ids=name_of
)
def test_the_code_on_the_page_runs(page, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text("utf-8")), "utf-8")
    (folder := tmp_path / "empty").mkdir()
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_on_the_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
