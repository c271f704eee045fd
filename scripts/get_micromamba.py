"""Installs micromamba into the given folder with py-rattler, for a machine without conda."""

import asyncio
import sys

import rattler


async def install(prefix: str) -> None:
    records = await rattler.solve(
        ["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(sys.argv[1]))
