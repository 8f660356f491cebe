"""Patches to other people's code. docs/patches.md lists them."""
