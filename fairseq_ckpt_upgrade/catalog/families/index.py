"""Every family, ours and the user's. Their flags are printed in this order."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator

from ...errors import UpgradeError
from ..family import Family, Kinds, Nested, OwnTask, Rows, Split, Stock, Tie, pattern
from ..registered import REGISTERED_NAMES

FAMILIES: list[Family] = []
_ITEMS = {"rows": Rows, "ties": Tie, "nested": Nested, "splits": Split, "sizes": tuple}
_ITEMS.update(dict.fromkeys(("marks", "lacks", "architectures", "others"), str))


def _faults(family: Family) -> Iterator[str]:
    for field, kind in _ITEMS.items():
        if type(items := getattr(family, field)) is not tuple or not all(isinstance(each, kind) for each in items):
            yield f"its {field} must be a tuple of {'sizes' if kind is tuple else kind.__name__}, such as (x,)."
            return
    spare = [each for each in family.stock.spare if isinstance(each, str)] if isinstance(family.stock, Stock) else []
    for glob in (
        *family.marks,
        *family.lacks,
        *family.architectures,
        *family.others,
        *spare,
        *(r[0] for r in family.rows),
    ):
        try:
            pattern(glob)
        except re.error:
            yield f"{glob} is no glob: its braces or brackets don't pair up."
    if not (any(family.marks) or family.architectures or family.tasks):
        yield "nothing would find it. Give it marks, architectures or tasks."
    elif re.search("[*#{]", "".join(family.marks[:1])):
        yield f"its first mark, {family.marks[0]}, must be a tensor's whole name, or empty."
    elif not family.marks and (family.rows or family.ties or family.sizes or family.nested):
        yield "it describes tensors, so it needs marks."
    if not isinstance(family.settings, Kinds):
        yield "its settings must be a Kinds."
    for name, task in family.tasks.items():
        if not isinstance(task, OwnTask) or name in (known := REGISTERED_NAMES["task"]) or task.like not in known:
            yield f"its task {name} must be none of fairseq's, and an OwnTask that is like one of them."
    stock = family.stock
    if stock and not (isinstance(stock, Stock) and stock.architecture in REGISTERED_NAMES["arch"]):
        yield "its stock must be a Stock with one of fairseq's architectures."
    elif stock and type(stock.spare) is not tuple:
        yield "its spare tensors must be a tuple, such as (x,)."


def register_family(family: Family) -> Family:
    """Describe a model to the plugin and to every command. `fairseq_ckpt_upgrade.families` has the parts of a `Family`.

    It wins over a built-in family that fits the same file. Registering your own name again replaces that family.
    """
    if not isinstance(family, Family):
        raise UpgradeError(f"register_family takes a fairseq_ckpt_upgrade.families.Family, and got {family!r}.")
    if faults := [f"the family {family.name} can't be registered: {fault}" for fault in _faults(family)]:
        raise UpgradeError(*faults)
    FAMILIES[:] = [*(each for each in FAMILIES if each.name != family.name or each in BUILT_IN), family]
    return family


BUILT_IN: list[Family] = []


def include(*modules: str) -> None:
    for module in modules:
        values = vars(importlib.import_module(f"{__package__}.{module}")).values()
        BUILT_IN.extend(register_family(each) for each in values if isinstance(each, Family) and each not in BUILT_IN)


include("transformer", "roberta", "heads", "adaptive", "non_autoregressive", "multilingual", "convolutional", "lstm")
include("wav2vec", "speech_to_text", "synthesis")
# The models of fairseq itself. The others are its forks'.
STOCK = tuple(BUILT_IN)
include("av_hubert", "biogpt", "contentvec", "data2vec2", "indictrans", "mms", "wavlm")
