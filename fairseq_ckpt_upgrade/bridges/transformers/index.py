"""Every table, and which of them serves a folder or a checkpoint."""

from __future__ import annotations

import os
from typing import Any

from ...catalog.structure import Structure
from ...errors import UpgradeError
from ...formats.safetensors_file import read_json
from . import bart, roberta
from .table import CONFIG, Export, Table

TABLES = [bart.M2M100(), bart.Bart(), bart.MBart(), roberta.XlmRoberta(), roberta.Roberta()]


def read_config(folder: str) -> tuple[Table, dict[str, Any]]:
    kinds, config = {table.kind: table for table in TABLES}, read_json(os.path.join(folder, CONFIG))
    if config.get("model_type") not in kinds:
        raise UpgradeError(f"its model_type is {config.get('model_type')}, and we convert {', '.join(kinds)}.")
    return kinds[config["model_type"]], config


def table_for(export: Export) -> Table:
    """The one that fits best."""
    families = Structure(export.checkpoint.weights).families.get("", ())
    if not (tables := [table for table in TABLES if table.family in families]):
        raise UpgradeError("it is neither RoBERTa nor a transformer with an encoder and a decoder, which we export.")
    before = export.foreign.get("config", {}).get("model_type")
    return min(tables, key=lambda t: (len(t.misfits(export.settings)), t.kind != before, not t.suits(export)))
