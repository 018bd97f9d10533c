"""Write docs/api.md from the docstrings of the public names. `make api` runs this.

A docstring has a summary and paragraphs, and then sections such as `Args:` and `Example:`. A guide
that it names, as in docs/training.md#epochs, becomes a link.
"""

import importlib
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
CHAPTERS = {
    "Opening data": "open open_frames open_patches Raw Ragged open_atoms open_deepmd Label "
    "open_folder from_reader synthetic concat",
    "Datasets": "Dataset",
    "Ops": "Cast Scale Clip Mask Orient Crop Bin Pad Resample",
    "Loading": "Loader Budget Blocks Feed",
    "Statistics": "statistics atom_statistics",
    "Graphs": "Neighbors PadGraphs compat.mace.ToMace compat.pyg.to_pyg",
    "Stand-ins and DALI": "dali.Pipeline compat.deepmd.main compat.mace_train.main "
    "compat.nequip.loader compat.nequip.data_module compat.nequip.dataset "
    "compat.ptyrad.install compat.ptyrad.uninstall compat.ptyrad.MeasDataLoader "
    "compat.nvalchemi.Dataset compat.nvalchemi.InMemoryDataset compat.omniloader.NpyFolderDataset",
    "Errors": "DataError",
}
"""The public names in the page's order, each without its leading `framefeed.`."""

_INTRODUCTION = """\
<!-- `make api` writes this page from the docstrings. Change those. -->
# API

This page and the [command line](cli.md) are the public interface, which keeps working in later
releases. Every other module is private. `help()` shows the same text, and [Words](words.md)
explains the terms. The examples assume:

```py
import numpy as np
import torch

import framefeed as ff
```"""
_SECTION = re.compile(r"(?m)^(Args|Attributes|Returns|Yields|Raises|Example):\n((?:(?: .*)?\n)*)")
_ENTRY = re.compile(r"(?m)^([*\w][\w., *]*): (.*(?:\n+ .*)*)")
_GUIDE = re.compile(r"(?<![`/\w])docs/([\w-]+\.md(?:#[\w-]+)?)")
_COLUMNS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Error"}


def find(name):
    """Return the object for a name such as `Loader` or `dali.Pipeline`."""
    module, _, attribute = f"framefeed.{name}".rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def members(thing):
    """Return the public methods and properties that framefeed defines on a class, by name."""
    bases = [base for base in getattr(thing, "__mro__", ()) if "framefeed" in base.__module__]
    return {
        name: value
        for base in reversed(bases)
        for name, value in vars(base).items()
        if not name.startswith("_")
        and (inspect.isfunction(value) or isinstance(value, property | cached_property))
    }


def parameters(thing):
    """Return what users pass to a function or class. They make no `Dataset` or `DataError`."""
    if not callable(thing) or thing in (find("Dataset"), find("DataError")):
        return None
    given = inspect.signature(thing).parameters.values()
    return [each.replace(annotation=each.empty) for each in given if each.name != "self"]


def sections(thing):
    """Return a docstring's opening text under "", and each of its sections under its title."""
    opening, *rest = _SECTION.split(f"{inspect.getdoc(thing) or ''}\n")
    found = {"": opening.strip()}
    for title, body, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if after.strip():
            raise ValueError(f"The docstring of {thing} has text after its section {title}.")
        found[title] = textwrap.dedent(body).strip()
    return found


def entries(body):
    """Return the meaning of each name in a section such as `Args:`, on one line."""
    return {name: " ".join(meaning.split()) for name, meaning in _ENTRY.findall(body)}


def _section(title, body):
    """Return one section as Markdown."""
    if title == "Example":
        return f"```pycon\n{body}\n```"
    if title in _COLUMNS:
        rows = [f"| {_COLUMNS[title]} | Meaning |", "|---|---|"]
        for name, meaning in entries(body).items():
            cell = meaning.replace("|", r"\|")
            rows.append(f"| `{name}` | {cell} |")
        body = "\n".join(rows)
    elif title:
        body = f"**{title}:** {body}"
    return _GUIDE.sub(r"[\1](\1)", body)


def _entry(level, title, thing):
    """Return the heading, signature and docstring of one name as Markdown."""
    blocks = [f"{'#' * level} `{title}`"]
    if (given := parameters(thing)) is not None:
        call = f"{title}{inspect.Signature(given)}"
        blocks.append(f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```")
    blocks += [_section(name, body) for name, body in sections(thing).items()]
    return "\n\n".join(blocks)


def page():
    """Return the text of docs/api.md. Members that classes share are described once."""
    blocks, described_under = [_INTRODUCTION], {}
    for chapter, names in CHAPTERS.items():
        blocks.append(f"## {chapter}")
        for name in names.split():
            title = f"framefeed.{name}" if "." in name else f"ff.{name}"
            blocks.append(_entry(3, title, find(name)))
            own, shared = [], {}
            for member, value in members(find(name)).items():
                if value in described_under:
                    shared.setdefault(described_under[value], []).append(f"`{member}`")
                else:
                    described_under[value] = title
                    own.append(_entry(4, f"{name.removeprefix('compat.')}.{member}", value))
            for other, listed in shared.items():
                blocks.append(textwrap.fill(f"As for `{other}`: {', '.join(listed)}.", 100))
            blocks += own
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
