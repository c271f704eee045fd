"""Builds the manual's site. `./run docs` runs it."""
