"""What both routes are built on: the caller's arrays, their checks, and a call's description."""
