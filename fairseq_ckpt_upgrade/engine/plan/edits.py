"""Changes that the user asks for: renaming, skipping, fewer layers and other lengths."""

from __future__ import annotations

import re

from ...catalog.conventions import POSITION_OFFSET, POSITIONS
from ...catalog.rules.index import replace_names
from ...checkpoint.ties import shared_storage
from ...checkpoint.value import learned
from ...errors import UpgradeError
from ...options import flag_name
from ...report import few, fold
from ...tensors.lazy import Fresh, Weights, concatenate
from .request import Draft


def rename(draft: Draft) -> None:
    """The longest matching prefix wins. A prefix is whole components of a name."""
    flag = draft.options.flag("rename")
    pairs = [(old.rstrip("."), new.rstrip(".")) for old, new in draft.options.pairs("rename")]
    changes: dict[str, Weights] = {}
    for old, new in sorted(pairs, key=lambda pair: len(pair[0])):
        names = [name for name in draft.weights if not old or name == old or name.startswith(old + ".")]
        if not names:
            draft.report.warnings.append(f"{flag} {old}={new} matches nothing.")
        for name in names:
            changes[name] = {".".join(filter(None, (new, name[len(old) :].lstrip(".")))): draft.weights[name]}
    if changes:
        draft.weights = replace_names(draft.weights, changes, flag)
        draft.report.rules[flag] = list(changes)


def skip(draft: Draft) -> None:
    """Globs match the file's names after the built-in rules, and before any renaming."""
    draft.skipped = draft.matching("skip", learned(draft.weights))
    if draft.request.target is None:  # otherwise the model's ties are the ones that count
        for alias, name in shared_storage(draft.weights).items():
            if (alias in draft.skipped) != (name in draft.skipped):
                flag = draft.options.flag("skip")
                raise UpgradeError(f"{flag} splits a tie: {alias} and {name} are one parameter. Skip both or neither.")
    if draft.skipped:
        draft.report.rules[draft.options.flag("skip")] = [name for name in draft.weights if name in draft.skipped]
        draft.weights = {name: tensor for name, tensor in draft.weights.items() if name not in draft.skipped}
    if spare := [name for name in draft.model.spare if name in draft.weights]:
        draft.report.rules[f"read as {draft.model.settings['arch']}"] = spare
        draft.report.notes.append(
            f"{draft.model.settings['arch']} has no place for {fold(spare)}, so they were left out."
        )
        draft.weights = {name: tensor for name, tensor in draft.weights.items() if name not in spare}


def keep_layers(draft: Draft) -> None:
    settings = draft.request.target.settings if draft.request.target else {}
    for stack in ("encoder", "decoder"):
        key = f"{stack}_layers_to_keep"
        if not settings.get(key):
            continue
        flag = flag_name(key)
        items = [item.strip() for item in str(settings[key]).split(",")]
        if not all(item.isdecimal() for item in items) or len(set(map(int, items))) < len(items):
            raise UpgradeError(f"{flag} is {settings[key]}. Give each layer's number once, separated by commas.")
        kept = sorted(map(int, items))
        pattern = re.compile(rf"({stack}\.(?:\w+\.)*?layers\.)(\d+)(\..*)")
        matches = {name: match for name in draft.weights if (match := pattern.fullmatch(name))}
        present = {int(match[2]) for match in matches.values()}
        pruned = draft.request.own_save or draft.checkpoint.settings.get(key) == settings[key]
        if pruned and len(present) == len(kept):
            continue
        if lacking := [str(layer) for layer in kept if layer not in present]:
            raise UpgradeError(
                f"{flag} names layer {few(lacking)}, but the file's {stack} has {len(present)} layers, numbered from 0."
            )
        changes: dict[str, Weights] = {name: {} for name in matches}
        for name, match in matches.items():
            if int(match[2]) in kept:
                changes[name] = {f"{match[1]}{kept.index(int(match[2]))}{match[3]}": draft.weights[name]}
        draft.weights = replace_names(draft.weights, changes, flag)
        draft.report.rules[f"{flag} {','.join(map(str, kept))}"] = list(changes)


def resize_positions(draft: Draft) -> None:
    """New positions repeat the old ones from the start, which keeps neighbours related."""
    target = draft.request.target
    if not draft.options.resize_positions:
        return
    resized = []
    for name, tensor in draft.weights.items():
        spec = target.tensors.get(name) if target and POSITIONS.fullmatch(name) else None
        old, new = (tensor.shape[0], spec.shape[0]) if spec and spec.shape[1:] == tensor.shape[1:] else (0, 0)
        if old == new or old <= POSITION_OFFSET:
            continue
        parts = [tensor.rows(0, min(old, new))]
        for start in range(old, new, old - POSITION_OFFSET):
            parts.append(Fresh(tensor.rows(POSITION_OFFSET, min(old, POSITION_OFFSET + new - start))).whole())
        draft.weights[name] = concatenate(parts, (new, *tensor.shape[1:]))
        draft.report.notes.append(f"{name}: {old - POSITION_OFFSET} positions became {new - POSITION_OFFSET}.")
        resized.append(name)
    flag = draft.options.flag("resize_positions")
    if resized:
        draft.report.rules[flag] = resized
    else:
        draft.warn_idle(f"{flag} changes nothing" + ("." if target else " without the training command."))
