"""Stored settings that have gone stale, repaired where their meaning is clear. The plugin and the tool share this."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...catalog import fields, stale, tasks
from ...catalog.family import Nested
from ...catalog.renamed import settings_to_repair
from ...catalog.rules.index import BUILT_IN, QUANTIZATION, apply_built_in
from ...catalog.rules.legacy import Context
from ...catalog.structure import Structure, measure
from ...checkpoint.settings import as_envelope, read_settings, with_settings
from ...checkpoint.ties import shared_storage
from ...checkpoint.value import Checkpoint
from ...report import few
from ...vocabulary.data_folder import DataFolder
from . import data_files as moved_paths
from .nested import as_held, find_pretrained, held_settings, nested_in, with_passed
from .stale_keys import FieldsOf, without_stale_keys


@dataclass
class Repair:
    """What is asked, and after `run` what was done."""

    # With the repairs made so far.
    checkpoint: Checkpoint
    # Settings that the user gives, by name. They are never repaired.
    given: Mapping[str, Any] = field(default_factory=dict)
    # The fairseq that will read the result. 0.12.2, unless it is here to ask.
    fields_of: FieldsOf = fields.fields_of
    # The pretrained file, where the user names it.
    pretrained: str | None = None
    # Whether the stored task will be set up, and the only folders that may have its dictionaries.
    with_task: bool = True
    folders: Sequence[str] | None = None
    # The files that gave a model its first values then no longer fit it.
    has_new_rows: bool = False

    # Each setting with its new value, and those that were dropped. A pretrained model's have a prefix.
    changed: dict[str, Any] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    # Why that fairseq would compute something else.
    obstacles: list[str] = field(default_factory=list)
    # The pretrained model whose settings are nowhere.
    unfound: Nested | None = None
    data: DataFolder | None = None
    files: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.checkpoint.settings, **self.given}

    def _store(self, state: dict[str, Any]) -> None:
        self.checkpoint = dataclasses.replace(self.checkpoint, trainer_state=state)

    def change(self, changes: Mapping[str, Any]) -> None:
        stored = self.checkpoint.settings.items()
        new = {key: value for key, value in changes.items() if key not in self.given and (key, value) not in stored}
        self.changed.update(new)
        self._store(with_settings(self.checkpoint.trainer_state, new))

    def _without_stale_keys(self, envelope: dict[str, Any], prefix: str, groups: Sequence[str]) -> dict[str, Any]:
        cleared = {key: None for key, value in self.given.items() if value is None}
        envelope, found = without_stale_keys(with_settings(envelope, cleared), self.fields_of, groups)
        self.dropped += [prefix + each.place for each in found if not each.needs]
        self.obstacles += stale.removed_features({**read_settings(envelope), **self.given}) + [
            f"its stored {prefix}{place} is {value}, which this fairseq lacks, and which may change what the model "
            f"computes. It needs {needs}."
            for place, value, needs in found
            if needs
        ]
        return envelope

    def _ties_as_they_are(self) -> dict[str, Any]:
        """Quantization replaces one name of a tie, and the others go on training by themselves."""
        context = Context(self.checkpoint.settings)
        if not any(BUILT_IN[QUANTIZATION](self.checkpoint.weights, context)):
            return {}
        weights, _ = apply_built_in(self.checkpoint.weights, context)
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        if (main := Structure(weights).main) is None:
            return {}
        found = measure(main.ties, shapes, {**self.checkpoint.ties, **shared_storage(weights)}, {})
        found.update({tie.implied_by: False for tie in main.ties if tie.implied_by and not found[tie.when]})
        return {key: value for key, value in found.items() if value != bool(self.settings.get(key))}

    def _repair_nested(self, nested: Nested) -> None:
        outer = self.checkpoint
        if (held := held_settings(outer, nested)) is None:
            found = find_pretrained(outer, nested, self.pretrained or self.given.get(nested.path))
            if found is None:
                self.unfound = nested if nested.settings else None
                return
            self.files += [file.path for file in found.files]
            if not nested.settings:
                moved = found.path != self.settings.get(nested.path)
                self.change({nested.path: os.path.abspath(found.path)} if moved else {})
                return
            held = as_envelope(as_held(outer, with_passed(outer, nested, found.trainer_state)))
            self.changed[nested.settings] = f"those of {found.path}"
        prefix = f"{nested.settings}."
        changes = settings_to_repair(read_settings(held), ())
        self.changed.update({prefix + key: value for key, value in changes.items()})
        held = self._without_stale_keys(with_settings(held, changes), prefix, ("model", "task"))
        stored = held["cfg"] if "cfg" in held else as_held(outer, held)
        self._store(with_settings(outer.trainer_state, {nested.settings: stored}))

    def _repair_paths(self) -> None:
        self.change(moved_paths.without_initialisers(self.settings, self.given, only_gone=not self.has_new_rows))
        if self.with_task:
            self.data, changes = moved_paths.find_data(self.checkpoint, self.settings, self.given, self.folders)
            self.change(changes)
            self.change(moved_paths.find_files(self.checkpoint, self.settings, self.given))
        task = tasks.task_of(self.settings)
        has_files = not self.with_task or (self.data is not None and not self.data.lacking)
        if task and task.sized_by and (sizing := moved_paths.sizing_dictionaries(self.checkpoint, task, has_files)):
            self.changed["task_state.dictionaries"] = f"stand-ins as long as {task.sized_by}"
            state = {**self.checkpoint.task_state, "dictionaries": sizing}
            self._store({**self.checkpoint.trainer_state, "task_state": state})

    def run(self) -> Repair:
        if not self.checkpoint.settings:
            return self
        self.change(settings_to_repair(self.checkpoint.settings, self.checkpoint.weights))
        self.change(self._ties_as_they_are())
        groups = ("model", "task") if self.with_task else ("model",)
        self._store(self._without_stale_keys(self.checkpoint.trainer_state, "", groups))
        if nested := nested_in(self.checkpoint.weights):
            self._repair_nested(nested)
        self._repair_paths()
        return self

    def lacking_pretrained(self, fix: str) -> list[str]:
        """The problem, if there is one. `fix` is how the user names a file, with `{}` for the setting."""
        if self.unfound is None:
            return []
        path, held = self.unfound.path, self.unfound.settings
        return [
            f"it holds no {held}, the settings of the pretrained model inside it, and its {path} is not here "
            f"({self.settings.get(path)}). Name the file that it was finetuned from: pass {fix.replace('{}', path)}."
        ]

    def notes(self, before: Mapping[str, Any]) -> list[str]:
        changed = [
            f"The stored {key} was {before[key]}, and is read as {value}."
            if before.get(key) is not None
            else f"The stored {key} is read as {value}."
            for key, value in self.changed.items()
        ]
        return [*changed, *self.dropped_note]

    @property
    def dropped_note(self) -> list[str]:
        note = f"Stored settings that fairseq lacks and that change no output were dropped: {few(self.dropped, 99)}."
        return [note] * bool(self.dropped)
