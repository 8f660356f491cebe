"""Which exports would take a checkpoint, from its names, shapes and settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable

from ...catalog.family import LABELS
from ...catalog.structure import Structure
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import Checkpoint, UnnamedState
from ...errors import UpgradeError
from ...formats.transformers.folder import fit
from ...formats.transformers.jobs import Export
from ...report import Report
from ...storage.inputs import naming
from .portable import require_words


def check_optimizer(checkpoint: Checkpoint) -> None:
    if isinstance(state := checkpoint.optimizer, UnnamedState):
        raise UpgradeError(f"its optimizer state has no names: {state.reason} Pass --weights-only.")


def ways_out(
    checkpoint: Checkpoint, vocabularies: Mapping[str, Vocabulary], anywhere: Sequence[str], for_fairseq: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """`checkpoint` has today's names. The others are its obstacles to every export, and to a folder for fairseq."""

    def to_fairseq() -> None:
        if for_fairseq:
            raise UpgradeError(*for_fairseq)
        for side in Structure(checkpoint.weights).by_side(checkpoint.weights).keys() - {LABELS}:
            require_words(vocabularies.get(side))

    checks: dict[str, Callable[[], str | None]] = {
        "dcp": lambda: check_optimizer(checkpoint),
        "safetensors": lambda: None,
        "transformers": lambda: fit(Export(checkpoint, vocabularies, Report(checkpoint.path, "", "convert"))).model,
        "fairseq": to_fairseq,
    }
    found = {}
    for form, check in checks.items():
        model, problems = None, list(anywhere)
        try:
            with naming(checkpoint.path):
                model = None if problems else check()
        except UpgradeError as error:
            problems = list(error.problems)
        found[form] = {"works": not problems, "class": model, "problems": problems}
    return found
