"""The files that go beside a checkpoint whose dictionaries exist nowhere else."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ...catalog.structure import Structure
from ...storage.atomic import Part
from ...storage.inputs import naming
from ..plan.make import Plan
from . import plain
from .conversion import change_settings, changes_rows
from .in_parts import holds
from .output import text_part
from .portable import configured_parts, data_settings, dictionary_parts

_NO_TOKENIZER = "It has no tokenizer.json or vocab.json, so no dictionary was written. Download one of them."
_NO_DICTIONARY = "Its symbols are not known, so no dictionary was written. Pass --from-dict FILE."


@dataclass
class Beside:
    folder: Path
    parts: list[Part] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    # Those that are there already, and stay as an input does: two conversions of one model share their dictionary.
    kept: list[str] = field(default_factory=list)

    def add(self, texts: Mapping[tuple[str, ...], str], read: Collection[str] = ()) -> None:
        """`read` are the files that the texts were made from."""
        own = set(map(os.path.realpath, read))
        for names, text in texts.items():
            there = [n for n in names if holds(self.folder / n, text) or os.path.realpath(self.folder / n) in own]
            self.kept += [str(self.folder / name) for name in there]
            if new := [name for name in names if name not in there and name not in self.names]:
                self.names += new
                self.parts.append(text_part(new, text))

    def _copy(self, name: str, path: str) -> None:
        if os.path.realpath(self.folder / name) != os.path.realpath(path):
            self.names.append(name)
            self.parts.append(lambda staging, _: shutil.copyfile(path, staging / name))

    def add_data(self, plan: Plan) -> None:
        """All that the task reads, which it is then pointed at."""
        if not Structure(plan.result.weights).by_side(plan.result.weights) and not plan.vocabularies:
            return
        if not (plan.vocabularies and all(known.words for known in plan.vocabularies.values())):
            imported = plan.result.form == "transformers"
            plan.report.warnings.append(_NO_TOKENIZER if imported else _NO_DICTIONARY)
            return
        with naming(plan.result.path):
            configuration, copied = configured_parts(plan)
            texts = {**dictionary_parts(plan), **plain.label_parts(plan), **configuration}
        self.add(texts, () if changes_rows(plan.report) else [*plan.dictionaries.values(), *plan.evidence_files])
        for name, path in copied.items():
            self._copy(name, path)
        if plan.result.settings.get("data") not in (None, folder := os.path.abspath(self.folder)):
            plan.report.notes.append(f"Its data folder is now {folder}.")
        change_settings(plan, data_settings(plan, folder))

    def tell(self, plan: Plan) -> None:
        plan.report.notes += [f"Written beside it: {', '.join(self.names)}."] * bool(self.names)
