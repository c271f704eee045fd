"""Turns the manual, which is written to be read in the repository too, into the site's pages."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from scripts.site import commands, messages, server

ROOT = Path(__file__).parents[2]

# What stands in place of <!-- generated: NAME -->.
GENERATORS: dict[str, Callable[[], str]] = {
    "commands": commands.reference,
    "messages": lambda: messages.reference(ROOT / "proto"),
    "flags": server.flags,
    "metrics": server.metrics,
    "alerts": lambda: server.alerts(ROOT / "deploy/helm/lossd/files/alerts.yaml"),
}
LANGUAGES = {".h": "cpp", ".cc": "cpp", ".cu": "cuda", ".cuh": "cuda", ".py": "python"}
LANGUAGES |= {".proto": "protobuf", ".yaml": "yaml", ".yml": "yaml", ".json": "json"}


def gather(folder: Path) -> None:
    """Writes them under their paths in the repository, so that their links stay right."""
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")):
        text = _with_linked_files(page, folder)
        text = re.sub(r"<!-- generated: (\w+) -->", lambda name: GENERATORS[name[1]](), text)
        # Formulas are written as GitHub and GitLab take them.
        text = re.sub(r"^```math\n(.*?)^```", r"\\[\n\1\\]", text, flags=re.S | re.M)
        text = re.sub(r"\$`([^`]+)`\$", r"\\(\1\\)", text)
        _place(page.relative_to(ROOT), folder).write_text(text)


def _place(path: Path, folder: Path) -> Path:
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    return folder / path


def _with_linked_files(page: Path, folder: Path) -> str:
    """Copies the page's pictures, and makes a page of each source file that it links to."""

    def follow(link: re.Match[str]) -> str:
        file = (page.parent / link[1]).resolve()
        path = file.relative_to(ROOT)
        if file.suffix == ".md":
            return link[0]
        if file.suffix == ".svg":
            shutil.copy(file, _place(path, folder))
            return link[0]
        listing = f"# {path}\n\n````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}````\n"
        # The generator passes over hidden folders.
        shown = Path("source", f"{path}.md".lstrip("."))
        _place(shown, folder).write_text(listing)
        return f"]({'../' * (len(page.relative_to(ROOT).parts) - 1)}{shown})"

    return re.sub(r"\]\((?!https?:)([^)#\s]+)\)", follow, page.read_text())
