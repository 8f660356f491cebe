"""One file for each family of models."""

from .index import FAMILIES

__all__ = ["FAMILIES"]
