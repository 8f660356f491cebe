"""The parts of a description that `register_family` takes. docs/forks.md has an example."""

from .catalog.family import Family, Kinds, Nested, OwnTask, Rows, Stock, Tie
from .catalog.sizes import Dimension, Layers, Stored, Switch

__all__ = ["Dimension", "Family", "Kinds", "Layers", "Nested", "OwnTask", "Rows", "Stock", "Stored", "Switch", "Tie"]
