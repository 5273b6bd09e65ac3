"""Let the manual's links work both in the repository and on the site.

The README becomes the first page, and each file outside docs/ that a page links to becomes a page too. A link to a file
that does not exist gets no page, so MkDocs reports it.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    texts = [(page, page.content_string) for page in files.documentation_pages()]
    for path in sorted({_target(page, link) for page, text in texts for link in LINK.findall(text)}):
        if path.is_file() and (name := _name_on_site(path)).startswith("source/"):
            content = f"# {path.relative_to(ROOT)}\n\n````{path.suffix[1:]}\n{path.read_text()}````\n"
            files.append(File.generated(config, name, content=content, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri.startswith("source/"):
        return markdown
    return LINK.sub(lambda link: _name_on_site(_target(page.file, link[0])), markdown)


def _target(page, link):
    return Path(os.path.normpath((ROOT if page.src_uri == "index.md" else ROOT / "docs") / link))


def _name_on_site(path):
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    return "index.md" if path == ROOT / "README.md" else f"source/{os.path.relpath(path, ROOT)}.md"
