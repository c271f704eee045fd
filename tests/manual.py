"""The manual's pages, for the tests that run their code or check their links."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]


def text_of(page):
    return (ROOT / page).read_text()


def blocks_of(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.S | re.M)


def block_with(page, text, language="python"):
    (block,) = (each for each in blocks_of(page, language) if text in each)
    return block
