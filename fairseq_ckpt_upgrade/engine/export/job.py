"""What the user asks of a conversion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ...checkpoint.value import Checkpoint
from ...options import TOOL, Options
from ...sources.opening import read_checkpoint
from ...tensors.lazy import LazyTensor
from ..model.changes import check_keys
from ..model.identify import identify
from ..model.model import Model, Reader
from ..plan.make import Plan
from ..plan.target import Target


class TrainingCommand(Protocol):
    """The `fairseq-train` command after `--`. The plugin builds its model."""

    target: Target
    # The files that fairseq reads for it.
    files: list[str]
    resets_optimizer: bool
    class_names: dict[str, str]

    def options(self, own_save: bool) -> dict[str, Any]: ...
    def initial(self, name: str) -> LazyTensor: ...
    def initial_criterion(self) -> dict[str, LazyTensor]: ...
    def stored_settings(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Job:
    # The options that the plugin has too, as they were typed.
    given: Mapping[str, Any] = field(default_factory=dict)
    reader: Reader = field(default_factory=Reader)
    command: TrainingCommand | None = None
    output: str = ""
    force: bool = False
    dtype: str | None = None
    weights_only: bool = False
    plain: bool = False
    world_size: int | None = None
    model_parallel_size: int | None = None
    to_dict: str | None = None
    to_langs: str | None = None
    user_dir: str | None = None
    pretrained: str | None = None
    sentencepiece_model: str | None = None
    bpe_codes: str | None = None
    quantization: str | None = None

    @property
    def options(self) -> Options:
        return Options.of(self.given, TOOL, self.pretrained)

    def identify(self, *checkpoints: Checkpoint) -> list[Model]:
        check_keys(self.options, checkpoints)
        if self.command is None:
            return [identify(each, self.options, self.reader) for each in checkpoints]
        given = self.command.options(checkpoints[0].is_own_save(self.command.target.settings))
        return [identify(each, Options.of({**given, **self.given}, TOOL), built=()) for each in checkpoints]

    def open(self, path: str) -> Model:
        return self.identify(read_checkpoint(path))[0]

    def inputs(self, plans: Iterable[Plan]) -> list[str]:
        """Return every file that is read for these plans, which no output replaces."""
        options = self.options
        pairs = [item[1:] for item in options.copy_rows if item.startswith("@")]
        named = ",".join(filter(None, (self.to_dict, self.sentencepiece_model, self.bpe_codes))).split(",")
        paths = [*options.from_dict, *pairs, *map(str.strip, named), options.from_langs, self.to_langs, self.pretrained]
        paths += map(str, Path(self.user_dir).rglob("*.py")) if self.user_dir else ()
        for plan in plans:
            paths += [*(file.path for file in plan.result.files), *plan.result.companions, *plan.evidence_files]
        return [*filter(None, paths), *(self.command.files if self.command else ())]
