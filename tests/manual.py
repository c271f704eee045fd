"""The manual's pages, for the tests that run their code or check their tables."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text()


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.S | re.M)


def first_column(page, heading):
    """Every `name` in the first column of the tables in that section."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", text_of(page), re.S | re.M)[1]
    return re.findall("`(.+?)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.M)))
