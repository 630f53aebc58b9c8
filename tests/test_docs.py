"""Every Python block in the docs runs, and their links lead somewhere."""

import re
import sys
import textwrap
import types
from pathlib import Path

import pytest

from ranks import loopback_environment

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
EXTRAS = ("onnxruntime", "transformers")


def examples(page):
    return [block for block in BLOCK.finditer(page.read_text()) if block[2] == "python"]


def case(page):
    marks = [pytest.mark.models] if "from transformers" in page.read_text() else []
    return pytest.param(page, marks=marks, id=page.name)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("__main__")  # Where pickle looks for the classes that a page defines.
    monkeypatch.setitem(sys.modules, "__main__", script)
    for block in examples(page):
        code = textwrap.dedent(block[3])
        for extra in EXTRAS:
            if re.search(rf"^(import|from) {extra}\b", code, re.MULTILINE):
                pytest.importorskip(extra)
        if "init_process_group" in code:
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback_environment()["GLOO_SOCKET_IFNAME"])
        lines_before = "\n" * block.string.count("\n", 0, block.start(3))  # for the traceback
        exec(compile(lines_before + code, str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_hides_behind_another_fence(page):
    hidden = [
        block[3]
        for block in BLOCK.finditer(page.read_text())
        if block[2] != "python"
        and (
            block[2].lower().startswith("py") or re.search(r"^import \w+$", block[3], re.MULTILINE)
        )
    ]
    assert hidden == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`.*?`", "", BLOCK.sub("", page.read_text()), flags=re.DOTALL)
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((path, anchor))
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []
