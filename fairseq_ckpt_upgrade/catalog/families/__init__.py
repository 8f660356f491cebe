"""One file for each family of models."""

from .index import BUILT_IN, FAMILIES, STOCK

__all__ = ["BUILT_IN", "FAMILIES", "STOCK"]
