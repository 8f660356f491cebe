"""What a checkpoint is. `identify` makes one, and training, decoding and every command work from it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...catalog import fields, forks, tasks
from ...catalog.families import BUILT_IN
from ...catalog.family import Nested
from ...catalog.registered import REGISTERED_NAMES
from ...catalog.settings import COMPUTING, FRAMING, Setting
from ...catalog.settings.comparison import deciding
from ...catalog.structure import Structure
from ...checkpoint.value import Checkpoint
from ...errors import UpgradeError
from ...options import TOOL, Options
from ...report import few
from ...tensors.lazy import LazyTensor, Weights
from ...vocabulary.data_folder import DataFolder
from ...vocabulary.evidence import find_symbols
from ...vocabulary.inquiry import Evidence
from .nested import nested_in, pretrained_part


class Reader:
    """The fairseq that will build a model from the stored settings. This one is 0.12.2, as the catalog knows it."""

    def stops_at(self, settings: Mapping[str, Any]) -> Collection[str]:
        """Return the groups in which a key that the dataclass lacks is an error. Elsewhere such a key is ignored."""
        return ("task",)

    def fields_of(self, group: str, name: str) -> Collection[str] | None:
        return fields.fields_of(group, name)

    def defines(self, settings: Mapping[str, Any], key: str) -> bool:
        """True if the code of this model or task takes the key itself, as a `--user-dir`'s or a later fairseq's may."""
        return False

    def registers(self, kind: str, name: str) -> bool:
        return name in REGISTERED_NAMES[kind]


class Standing(enum.Enum):
    """What follows from a stored setting that the reader does not take."""

    DROPPED = enum.auto()  # stock would stop at it, and it changes no output
    MOVED = enum.auto()  # stock would stop at it, and it is unknown and off
    OFF = enum.auto()  # unknown, and off
    IGNORED = enum.auto()  # unknown and on, and stock would ignore it
    THEIRS = enum.auto()  # unknown and on, and the reader's own code takes it
    STOPS = enum.auto()  # unknown and on, and stock would stop at it
    LACKING = enum.auto()  # it changes the output, and needs another fairseq


UNKNOWN_AND_ON = (Standing.IGNORED, Standing.THEIRS, Standing.STOPS)


class Finding(NamedTuple):
    standing: Standing
    # Such as `task.eval_wer`, or `w2v_args.model.adp_num` in a pretrained model's settings.
    place: str
    value: Any
    needs: str = "the fairseq that wrote it, or its --user-dir"

    @property
    def key(self) -> str:
        return self.place.rpartition(".")[2]

    def __str__(self) -> str:
        return f"{self.place} is {str(self.value)[:80]}"


@dataclass
class Repairing:
    """A model while it is being identified."""

    checkpoint: Checkpoint
    source: Checkpoint
    options: Options
    reader: Reader
    # The groups that the reader will build from the stored settings: the model, its task, or neither.
    built: Collection[str]
    # What the caller passes to fairseq itself. It is never repaired.
    overrides: Mapping[str, Any]
    weights: Weights
    structure: Structure
    changed: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    unfound: Nested | None = None
    files: list[str] = field(default_factory=list)
    as_stock: bool = False
    spare: list[str] = field(default_factory=list)
    # What the catalog says of a fork's settings, where the file is read without the fork's code.
    own: dict[str, Setting] = field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.checkpoint.settings, **self.overrides}

    def change(self, changes: Mapping[str, Any]) -> None:
        stored = self.checkpoint.settings.items()
        new = {key: value for key, value in changes.items() if key not in self.overrides and (key, value) not in stored}
        self.changed.update(new)
        self.checkpoint = self.checkpoint.with_settings(new)


@dataclass(frozen=True)
class Model:
    # With its settings repaired, but for the paths of its data. Its tensors have the file's own names.
    checkpoint: Checkpoint
    options: Options
    # The settings before any repair, with the user's changes.
    stored: Mapping[str, Any]
    # The tensors under today's names, and the families that they show.
    weights: Mapping[str, LazyTensor]
    structure: Structure
    # Each repaired setting with its new value. A pretrained model's have a prefix.
    changed: Mapping[str, Any]
    findings: tuple[Finding, ...]
    # The folder that has the task's files or, if none has all, the likeliest one.
    data: DataFolder | None
    # The pretrained model inside this one, if its settings are nowhere.
    unfound: Nested | None
    # The other checkpoints that were read for it.
    files: tuple[str, ...]
    # The file under its own architecture and task, with the user's other changes.
    source: Checkpoint
    # Whether a fork's file is read as one of fairseq's models, and the tensors that the catalog then leaves out.
    as_stock: bool
    spare: tuple[str, ...]
    # The settings that the user has removed.
    removed: tuple[str, ...]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.checkpoint.settings

    @property
    def task(self) -> tasks.Task:
        return tasks.task_of(self.settings) or tasks.Task()

    def symbols(self, side: str, rows: int, weights: Weights, **details: Any) -> Evidence:
        """Return what the rows of one side stand for. Raises UpgradeError with the option that would tell."""
        # These were repaired for the reader's sake, and their stored values tell which model it is.
        telling = {key: self.stored.get(key) for key in ("arch", "langs", "lang_dict")}
        repaired = {key: value for key, value in telling.items() if value != self.settings.get(key)}
        trained = self.source if self.has_own_dictionary else self.checkpoint.with_settings(repaired)
        try:
            return find_symbols(trained, weights, side, rows, self.options, **details)
        except UpgradeError as error:
            own = [each for each in self.structure.families.get("", ()) if each not in BUILT_IN]
            claims = [f"{r.glob} (the family {each.name})" for each in own for r in each.rows if r.side == side]
            hint = f" Or correct the description that gives a row for each symbol to {few(claims)}." if claims else ""
            raise UpgradeError(*error.problems[:-1], error.problems[-1] + hint, path=error.path) from error

    @property
    def has_own_dictionary(self) -> bool:
        """True if it is read under a task of fairseq's, and its own task made the dictionary in another way."""
        own = tasks.described(name := self.source.settings.get("task"))
        return bool(own and (own.dictionary or own.appends) and name != self.settings.get("task"))

    @property
    def read_as(self) -> dict[str, Any]:
        """The user's changes by which a fork's file is read as fairseq's model. A fix repeats them."""
        names = {key: self.settings.get(key) for key in ("arch", "task")}
        return {**names, **dict.fromkeys(self.removed)} if self.as_stock else {}

    @functools.cached_property
    def foreign(self) -> list[str]:
        """The problem of a file that is another library's."""
        bare = not (self.settings or self.checkpoint.provenance or self.options.rename)
        return list(filter(None, [forks.other_library(self.checkpoint.path, self.weights)])) if bare else []

    def found(self, *standings: Standing) -> list[Finding]:
        return [each for each in self.findings if each.standing in standings]

    def accepting(self, findings: Iterable[Finding]) -> str:
        """Return the sentence that tells how to go on without those settings."""
        removal = self.options.setting(dict.fromkeys(each.key for each in findings))
        return f"If you know that the model computes the same without, pass {removal}"

    def refusing(self, findings: Sequence[Finding]) -> list[str]:
        """Return one problem for all those settings, with what has each and the way to accept them."""
        by_need = {one.needs: ", ".join(str(each) for each in findings if each.needs == one.needs) for one in findings}
        told = "; ".join(f"its stored {some}, which this fairseq lacks: it needs {it}" for it, some in by_need.items())
        return [f"{told}. That may change what the model computes. {self.accepting(findings)}"] if findings else []

    @property
    def lacking_pretrained(self) -> list[str]:
        if self.unfound is None:
            return []
        key, held = self.unfound.path, self.unfound.settings
        fix = "--pretrained FILE" if self.options.door is TOOL else self.options.setting({key: "PATH"})
        return [
            f"it holds no {held}, the settings of the pretrained model inside it, and its {key} is not here "
            f"({self.settings.get(key)}). Name the file that it was finetuned from: pass {fix}."
        ]

    @property
    def obstacles(self) -> list[str]:
        """Why the reader can't build this model from its settings, or would compute something else."""
        return [*self.foreign, *self.lacking_pretrained, *self.refusing(self.found(Standing.LACKING, Standing.STOPS))]

    @property
    def notes(self) -> list[str]:
        notes = [
            f"The stored {key} was {self.stored[key]}, and is read as {value}."
            if self.stored.get(key) is not None
            else f"The stored {key} is read as {value}."
            for key, value in self.changed.items()
        ]
        for standing, what in (
            (Standing.DROPPED, "that fairseq lacks and that change no output were dropped"),
            (Standing.MOVED, "that we don't know and that are off were set aside"),
            (Standing.OFF, "that we don't know and that are off"),
        ):
            if found := self.found(standing):
                notes.append(f"Stored settings {what}: {few([each.place for each in found], 99)}.")
        return notes

    @property
    def warnings(self) -> list[str]:
        ignored = "; ".join(map(str, self.found(Standing.IGNORED)))
        return [f"It stores settings that we don't know, and that fairseq ignores: {ignored}."] if ignored else []

    @functools.cached_property
    def deciding(self) -> dict[str, Any]:
        """The settings that decide its output and that no tensor shows, with those of a pretrained model inside."""
        found = deciding(self.settings, self.structure.name)
        for key, own in forks.own_settings(self.structure, self.settings).items():
            if own.kind in (COMPUTING, FRAMING):
                found[key] = None if own.is_idle(self.settings.get(key)) else self.settings[key]
        nested, inner = nested_in(self.checkpoint), pretrained_part(self.checkpoint)
        if nested and inner is not self.checkpoint:
            held = deciding(inner.settings, Structure(inner.weights).name)
            found.update({f"{nested.settings}.{key}": value for key, value in held.items()})
        return found

    def differences(self, other: Model) -> dict[str, tuple[Any, Any]]:
        """Return the settings by which the two may compute differently from equal weights, each with both values."""
        pairs = {key: (value, other.deciding[key]) for key, value in self.deciding.items() if key in other.deciding}
        if self.settings and other.settings:
            ours, theirs = ({each.key: each.value for each in model.found(*UNKNOWN_AND_ON)} for model in (self, other))
            pairs.update({key: (ours.get(key), theirs.get(key)) for key in {**ours, **theirs}})
            names = self.settings.get("arch"), other.settings.get("arch")
            if all(names) and not REGISTERED_NAMES["arch"].issuperset(names):
                pairs["arch"] = names
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
