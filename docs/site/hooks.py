"""MkDocs hooks that add what docs/ does not hold: the README, the API reference and linked files.

The manual's links are written for a reader of the repository. On the site, a link that leaves docs/
leads to a page that shows that file. One whose file is missing gets no page, so MkDocs reports it.
"""

import posixpath
import re
import runpy
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Code is matched first, so that `table[i](x)` is not taken for a link.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`]*`|\]\((?!\w+:)(?P<path>[^)#]+)", re.M | re.S)

api = runpy.run_path(str(HERE / "api.py"))


def on_config(config):
    reference = [{title: f"api/{module}.md"} for module, title in api["PAGES"].items()]
    config.nav.append({"API reference": reference})


def on_files(files, config):
    def add(address, content):
        files.append(File.generated(config, address, content=content))

    waiting = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    seen = set(waiting)
    while waiting:
        path = waiting.pop()
        text, linked = _relinked(path) if path.suffix == ".md" else (_listing(path), set())
        if original := files.get_file_from_path(_address(path)):
            files.remove(original)
        add(_address(path), text)
        if _address(path).startswith("source/"):
            files.get_file_from_path(_address(path)).inclusion = InclusionLevel.NOT_IN_NAV
        waiting += [x for x in linked - seen if x.is_file() and not _is_in_docs(x)]
        seen |= linked

    for module in api["PAGES"]:
        add(f"api/{module}.md", api["page"](module))
    add("site.css", (HERE / "site.css").read_text())
    return files


def _is_in_docs(path):
    return path.parent == ROOT / "docs"


def _address(path):
    """Where a file of the repository is on the site."""
    if path == ROOT / "README.md":
        return "index.md"
    if _is_in_docs(path):
        return path.name
    # Servers hide names that start with a dot, and MkDocs renames README.md.
    parts = [part.lstrip(".") for part in path.relative_to(ROOT).parts]
    return f"source/{'/'.join(parts)}.md"


def _relinked(page):
    """A page's text with its links as the site needs them, and the files that they lead to."""
    linked = set()

    def relink(match):
        if not match["path"]:
            return match[0]
        target = (page.parent / match["path"]).resolve()
        if not target.is_relative_to(ROOT):
            return match[0]
        linked.add(target)
        return "](" + posixpath.relpath(_address(target), posixpath.dirname(_address(page)) or ".")

    return CODE_OR_LINK.sub(relink, page.read_text(encoding="utf-8")), linked


def _listing(path):
    name, text = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
    return f"# {name}\n\n`````{path.suffix[1:] or 'text'}\n{text}\n`````\n"
