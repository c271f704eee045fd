"""Gathers the pages, has Zensical build them, and typesets their formulas. Any warning fails."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.site import pages

HERE = Path(__file__).parent


def build(tools: Path, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    pages.gather(folder / "pages")
    katex = tools / "lib/node_modules/katex/dist"
    assets = folder / "pages/assets"
    shutil.copytree(katex / "fonts", assets / "fonts")
    for style in (katex / "katex.min.css", HERE / "site.css"):
        shutil.copy(style, assets)
    shutil.copy(katex.parent / "LICENSE", assets / "katex.LICENSE.txt")
    shutil.copy(HERE / "site.yml", folder)

    variables = os.environ | {
        "PATH": f"{tools / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(pages.ROOT / "client/python"),
    }
    for command in (
        ["zensical", "build", "--strict", "--config-file", "site.yml"],
        ["node", str(HERE / "typeset.js"), str(katex / "katex.js"), "html"],
    ):
        if subprocess.run(command, cwd=folder, env=variables, check=False).returncode:
            sys.exit(f"the site's build failed in {command[0]}")
    print(f"The site is in {folder / 'html'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the environment with Zensical and KaTeX")
    parser.add_argument("folder", type=Path, help="where to build; it is emptied first")
    args = parser.parse_args()
    build(args.tools.resolve(), args.folder.resolve())
