"""The version, which packaging takes from the repository's VERSION."""

from importlib import metadata

try:
    __version__ = metadata.version("lossd")
except metadata.PackageNotFoundError:  # The source is on the path, but has not been installed.
    __version__ = "0+unknown"
