"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {
    "nvidia.dali": "nvidia",
    "nvalchemi": "nvalchemi",
    "omniloader": "omniloader",
    "ptyrad": "ptyrad",
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    code = "\n".join(examples(page))
    for module, word in OPTIONAL.items():
        if re.search(rf"^(from|import) .*\b{word}\b", code, re.MULTILINE):
            pytest.importorskip(module)
    run_python(code, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_the_readme_lists_every_page(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
