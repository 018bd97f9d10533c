"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
IMPORTS_AN_EXTRA = r"(?m)^(from|import) .*\b(nvidia|nvalchemi|omniloader|ptyrad)\b"


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def case(page):
    """The README's example is the first that anyone runs, so it is among the quick tests."""
    marks = [pytest.mark.extras] * bool(re.search(IMPORTS_AN_EXTRA, examples(page)))
    marks += [pytest.mark.slow] * (page.name != "README.md")
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    run_python(examples(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_the_readme_lists_every_page(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
