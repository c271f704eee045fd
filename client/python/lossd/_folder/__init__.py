"""A teacher's head and states in a folder. docs/states.md describes the format."""
