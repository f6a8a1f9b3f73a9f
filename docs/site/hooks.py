"""What the site shows that is not written in docs/."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
FROM_ROOT = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
NAMES = "<!-- names -->"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README and the changelog, with their links as seen from docs/."""
    for source, page in FROM_ROOT.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        text = re.sub(r"(?<=\]\()(docs/|README\.md|CHANGELOG\.md)", lambda link: FROM_ROOT.get(link[0], ""), text)
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, config: MkDocsConfig, files: Files, **_: object) -> str:
    """Fill in the reference's table of names, from its other pages."""
    if NAMES not in markdown:
        return markdown
    (pages,) = (section["API reference"] for section in config.nav if "API reference" in section)
    rows = ["| Topic | Names |", "|---|---|"]
    for page in pages[1:]:
        text = files.get_file_from_path(page).content_string
        names = (f"[`{name}`][jbayes.{name}]" for name in re.findall(r"^::: jbayes\.(\S+)", text, re.MULTILINE))
        rows.append(f"| [{text.splitlines()[0].removeprefix('# ')}]({Path(page).name}) | {', '.join(names)} |")
    return markdown.replace(NAMES, "\n".join(rows))
