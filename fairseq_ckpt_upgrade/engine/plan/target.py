"""What a checkpoint is fitted to, with nothing of torch or fairseq in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from ...checkpoint.flat_layout import Layout, Member, ParameterBlock
from ...checkpoint.symbols import Vocabulary
from ...checkpoint.value import CRITERION_PREFIX
from ...tensors.lazy import LazyTensor, Source, Weights


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    # False for buffers and frozen parameters.
    trainable: bool


class Initial(Source):
    """The model's own initial value of `name`, fetched only if somebody reads it."""

    def __init__(self, name: str, fetch: Callable[[], LazyTensor]) -> None:
        self.name, self._fetch = name, fetch
        self._value: LazyTensor | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._value = self._value or self._fetch()
        size = self._value.itemsize
        self._value.elements(offset // size, (offset + len(buffer)) // size).read_into(buffer)


@dataclass
class OptimizerTarget:
    # As `--optimizer` names it, and the classes that fairseq records. None where they aren't known.
    kind: str | None = None
    criterion_class: str | None = None
    # Whether one float32 vector stands for all parameters, as under `--fp16`.
    flat: bool = False
    world_size: int = 1
    # Whether it keeps its moments in float16, with scales.
    scaled: bool = False
    # The optimizer's own parameters, where it exists already.
    blocks: list[ParameterBlock] | None = None


@dataclass
class Target:
    tensors: dict[str, Spec]
    ties: dict[str, str] = field(default_factory=dict)
    layout: Layout | None = None
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    criterion: dict[str, Spec] = field(default_factory=dict)
    optimizer: OptimizerTarget | None = None
    # Runs the model's own upgrade methods, which see its own values under the listed names. They may change `tensors`.
    own_methods: (
        Callable[[Weights, dict[str, Any], list[str], dict[str, Any]], tuple[Weights, dict[str, Any]]] | None
    ) = None
    # The tensors that those methods added to the model or removed from it.
    restructured: list[str] = field(default_factory=list)
    # Whether a module reads this entry of the state dict itself, though it is no tensor.
    takes: Callable[[str], bool] = lambda name: False

    @property
    def language_lists(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.settings.get("lang_dict")]))

    def first_name(self, name: str) -> str:
        return self.ties.get(name, name)

    def optimizer_blocks(self) -> list[ParameterBlock]:
        """The optimizer's parameters as `Trainer` lists them: the model's trainable ones, then the criterion's."""
        if self.optimizer and self.optimizer.blocks is not None:
            return self.optimizer.blocks
        criterion = [Member(CRITERION_PREFIX + n, spec.shape) for n, spec in self.criterion.items() if spec.trainable]
        if self.layout is not None:
            blocks = self.layout.in_optimizer_order(self.tensors)
            trainable = [block for block in blocks if self.tensors[block.members[0].name].trainable]
            return trainable + [ParameterBlock.single(*member) for member in criterion]
        members = [Member(n, spec.shape) for n, spec in self.tensors.items() if spec.trainable and n not in self.ties]
        if self.optimizer and self.optimizer.flat:
            return [ParameterBlock("the flat float32 parameter", (*members, *criterion), flattened=True)]
        return [ParameterBlock.single(*member) for member in members + criterion]
