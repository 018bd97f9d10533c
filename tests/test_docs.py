"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import json
import re

import pytest

from tests.support import ROOT, run_python

README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
IMPORTS_AN_EXTRA = r"(?m)^(from|import) .*\b(nvidia|nvalchemi|omniloader|ptyrad|pyg)\b"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
INTERFACE = json.loads((ROOT / "tests/fixtures/interface.json").read_text())
COMMANDS = INTERFACE.pop("commands")


def examples(page):
    return "\n".join(code for kind, code in BLOCK.findall(page.read_text()) if kind == "python")


def prose(page):
    return BLOCK.sub("", page.read_text())


def code_in(page):
    """Each block, and each stretch between backticks."""
    blocks = [code for _, code in BLOCK.findall(page.read_text())]
    return blocks + re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def parameters(signature):
    return set(re.findall(r"[(,]\s*\**([a-z_]\w*)", signature))


def case(page):
    """The README's example is the first that anyone runs, so it is among the quick tests."""
    marks = [pytest.mark.extras] * bool(re.search(IMPORTS_AN_EXTRA, examples(page)))
    marks += [pytest.mark.slow] * (page != README)
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    run_python(examples(page), cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_and_the_readme_lists_every_page(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
    assert page == README or f"({page.relative_to(ROOT)})" in README.read_text()


@pytest.mark.parametrize("module", INTERFACE)
def test_the_api_reference_names_every_public_name_with_its_arguments(module):
    code = code_in(ROOT / "docs/api.md")

    def is_documented(name, signature):
        word = rf"\b{name.rpartition('.')[2]}\b"
        if not signature:
            return any(re.search(word, text) for text in code)
        calls = (call for text in code for call in re.findall(rf"{word}(\([^)]*\))", text))
        return any(parameters(signature) <= parameters(call) for call in calls)

    assert any(module in text for text in code)
    assert [
        name for name, known in INTERFACE[module].items() if not is_documented(name, known)
    ] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_line_reference_names_every_command_with_its_flags(command):
    rows = re.findall(rf"(?m)^\| `framefeed {command}\b.*", (ROOT / "docs/cli.md").read_text())
    flags = re.compile(r"--[\w-]+")
    assert rows
    assert set(flags.findall(COMMANDS[command])) - {"--json"} <= set(flags.findall(" ".join(rows)))
