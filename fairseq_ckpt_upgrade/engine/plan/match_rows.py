"""The step that gives every tensor with a row per symbol the target's rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...catalog import tasks
from ...catalog.family import LABELS
from ...catalog.structure import Structure, side_of
from ...checkpoint.objects import map_tensors
from ...checkpoint.symbols import Vocabulary
from ...errors import UpgradeError
from ...report import RowReport, few, fold
from ...tensors.lazy import LazyTensor, Weights
from ...vocabulary.inquiry import Evidence
from ...vocabulary.row_map import RowMap, copies_in
from ..model import flags
from .request import Draft
from .target import Target


@dataclass
class _Side:
    """The tensors that depend on one dictionary."""

    # Renaming can make these differ.
    in_file: str
    name: str
    rows: int = 0
    movable: list[str] = field(default_factory=list)
    # Those that depend on its order, and have no row for each symbol.
    bound: list[str] = field(default_factory=list)


def _sides_of_unknown_model(draft: Draft, target: Target, structure: Structure) -> Iterator[_Side]:
    """Any of its tensors that is as long as a dictionary may depend on its order."""
    for side, vocabulary in target.vocabularies.items():
        own = (name for name in draft.weights if structure.is_users_own(name) and name in target.tensors)
        if names := [name for name in own if len(vocabulary) in draft.weights[name].shape]:
            draft.immovable[side] = (
                f"we don't know this model, and so not whether {fold(names, 2)} has a row for each symbol. Use the "
                "file's dictionary."
            )
            yield _Side(side, side, len(vocabulary), bound=names)


def _sides(draft: Draft, upgraded: Weights, structure: Structure) -> list[_Side]:
    target, weights = draft.request.target, draft.weights
    in_file = {} if upgraded == weights else {tensor: name for name, tensor in reversed(upgraded.items())}
    sides: dict[tuple[str, str], _Side] = {}
    heads = [tasks.labelled_head(each.settings) for each in (draft.checkpoint, target) if each]
    for name, tensor in weights.items():
        was = in_file.get(tensor, name) if in_file and upgraded.get(name) != tensor else name
        new = structure.rows(name)
        old = new if was == name else structure.rows(was)
        if (rows := new or old) is None or not tensor.shape:
            continue
        key = (old.side if old else side_of(was), new.side if new else side_of(name))
        if target and key[1] not in target.vocabularies:
            continue
        by_symbol = rows.kind == "each"
        spec = target.tensors.get(name) if target else None
        if rows.side == LABELS and not all(map(name.startswith, heads)):
            continue
        if target and spec is None and draft.options.allows_unused(name):
            continue
        side = sides.setdefault(key, _Side(*key))
        # A model may have more or fewer rows than symbols.
        spare = spec.shape[0] - len(target.vocabularies[side.name]) if by_symbol and target and spec else 0
        if by_symbol and not spare and (not side.movable or side.rows == tensor.shape[0]):
            side.rows = tensor.shape[0]
            side.movable.append(name)
            continue
        side.bound.append(name)
        if not side.movable and rows.kind != "bound":
            side.rows = tensor.shape[0] - spare + (0 if by_symbol else side.rows)
    if target and structure.main is None and not sides:
        return list(_sides_of_unknown_model(draft, target, structure))
    for side in sides.values():
        side.rows = side.rows or (len(target.vocabularies[side.name]) if target else 0)
    return list(sides.values())


def _place_users_own(draft: Draft, structure: Structure, matched: list[tuple[_Side, RowMap]]) -> None:
    """A tensor that is as long as a dictionary moves with it, if nothing else in the model explains that length."""
    target, weights = draft.request.target, draft.weights
    placed = {name for side, _ in matched for name in side.movable}
    judged = placed.union(*(side.bound for side, _ in matched))
    lengths = {side.rows for side, _ in matched}
    as_long = (name for name, tensor in weights.items() if name not in judged and lengths.intersection(tensor.shape))
    own = [name for name in as_long if structure.is_users_own(name)]
    widths = {n for name in placed for n in weights[name].shape[1:]}
    widths.update(n for name in weights.keys() - placed - set(own) for n in weights[name].shape)
    widths.update(n for name in own for n in weights[name].shape[1:])
    for name in own:
        shape, spec = weights[name].shape, target.tensors.get(name) if target else None
        able = [(side, rows) for side, rows in matched if side.rows in shape]
        if spec is not None:  # where the dictionary's length changes, the model shows what follows it
            able = [(s, r) for s, r in able if (s.rows, len(r.target)) in zip(shape, spec.shape)]
        if not able or (target and spec is None and draft.options.allows_unused(name)):
            continue
        if not name.startswith("encoder."):  # an encoder may have a head for the target's symbols
            able = [(s, r) for s, r in able if s.name == side_of(name)] or able
        side, rows = able[0]
        shown = spec is not None and shape[1:] == spec.shape[1:] and shape != spec.shape
        one_map = all((r.source, r.target) == (rows.source, rows.target) for _, r in able)
        if one_map and (shown or side.rows not in widths):
            side.movable.append(name)
            continue
        for side, _ in able:
            draft.immovable.setdefault(
                side.name,
                f"{name} is {list(shape)}, and nothing tells whether its {side.rows} stands for the dictionary's "
                "symbols. Keep the file's dictionary and languages.",
            )
    # These are passed on whole.
    others: list[LazyTensor] = []
    map_tensors([draft.attachments, draft.checkpoint.criterion], others.append)
    for side, _ in matched:
        if side.rows not in widths and any(side.rows in tensor.shape for tensor in others):
            draft.immovable.setdefault(
                side.name,
                f"the criterion, or state beside the weights, has a tensor of {side.rows} rows, which we can't move. "
                "Keep the file's dictionary and languages.",
            )


def _check_decodable(draft: Draft, rows: RowMap) -> None:
    stored = flags.command_line(flags.task_flags(draft.model.stored, rows.source, {}))
    advice = f"Decode with the dictionary and the flags that it was trained with: {stored}"
    if invented := rows.invented():
        if rows.source.word_count == rows.target.word_count and not rows.moved:
            advice += f". If you only renamed rows, name that dictionary: {draft.options.spelled('from_dict', 'FILE')}"
        raise UpgradeError(f"the file has no row for {few(invented)}, and decoding never invents one. {advice}")
    if rows.source.languages and not rows.target.languages and set(rows.source.languages) <= set(rows.dropped):
        raise UpgradeError(
            f"the file has {len(rows.source.languages)} language rows and this task has none, so its output would be "
            f"nonsense. {advice}"
        )


def _describe(rows: RowMap, side: str, found: Evidence) -> RowReport:
    added = {symbol: rows.starts[row].label for row, symbol in rows.added.items()}
    moved = rows.moved
    kept = len(rows.target) - moved - len(added)
    return RowReport([side], [], found.evidence, len(rows.source), len(rows.target), kept, moved, added, rows.dropped)


def _establish(draft: Draft, side: _Side, upgraded: Weights, wanted: Vocabulary | None) -> tuple[RowMap, Evidence]:
    request = draft.request
    edited = any(upgraded.get(name) != draft.weights[name] for name in side.movable)
    checked = request.uses_symbols or request.revise is not None or edited
    details = {"target": wanted, "target_lists": request.target_lists, "checked": checked}
    found = draft.model.symbols(side.in_file, side.rows, upgraded, decodes=request.action == "decode", **details)
    source = found.vocabulary
    revised = request.revise(side.name, source) if request.revise and side.name != LABELS else wanted or source
    return RowMap(source, revised, side.name), found


def _match_sides(draft: Draft, upgraded: Weights, sides: list[_Side]) -> list[tuple[_Side, RowMap, RowReport]]:
    request, options, report = draft.request, draft.options, draft.report
    copies, copied = copies_in(options), set()
    done: dict[tuple[LazyTensor, Vocabulary | None], tuple[RowMap, RowReport, Evidence]] = {}
    matched, task = [], tasks.task_of(draft.checkpoint.settings)
    for side in sides:
        names = side.movable + side.bound
        wanted = request.target.vocabularies[side.name] if request.target else request.new_words(side.name)
        key = (draft.weights[names[0]], wanted)
        rows = None
        try:
            if key in done:
                done[key][1].sides.append(side.name)
            else:
                rows, found = _establish(draft, side, upgraded, wanted)
                if side.name == LABELS and not set(rows.source.symbols) & set(rows.target.symbols):
                    report.notes.append(f"{fold(names)} were trained on other labels, none of which is left.")
                    continue
                if request.action == "decode":
                    _check_decodable(draft, rows)
                copied |= rows.choose_starts(options, copies)
                if side.name != LABELS and not (side.bound or (task and task.alphabet)):
                    rows.check_share_of_new_words(options, copies)
                done[key] = rows, _describe(rows, side.name, found), found
                report.vocabularies.append(done[key][1])
                report.warnings += [w for w in found.warnings + rows.warnings if w not in report.warnings]
        except UpgradeError as error:
            needed = (request.target and side.movable) or request.revise or options.from_dict or options.from_langs
            if rows is not None or (needed and side.name != LABELS):
                draft.refuse(error)
                draft.explained.update(names)
            else:  # no row changes, so no evidence is needed
                report.notes.append(f"The symbols of {fold(names)} are not known, and are not recorded.")
                draft.unknown[side.name] = side.rows, error.problems
            continue
        rows, described, found = done[key]
        matched.append((side, rows, described))
        draft.vocabularies[side.name] = rows.target
        draft.evidence_files += found.files
        if found.dictionary:
            draft.dictionaries[side.name] = found.dictionary
    if not draft.problems:
        flag = options.flag("copy_rows")
        for new in sorted(copies.keys() - copied):
            draft.warn_idle(f"{flag} {new}={copies[new]} matches nothing: {new} is not a new symbol.")
    return matched


def match_rows(draft: Draft, upgraded: Weights) -> None:
    """`upgraded` are the file's tensors before the user's edits. All of a side's rows move, or none."""
    structure = Structure([*upgraded, *draft.weights])
    sides = _sides(draft, upgraded, structure)
    if not any(side.rows for side in sides):
        if draft.request.revise:
            raise UpgradeError(
                "it has no tensor that we know to have a row for each symbol, so no dictionary applies to it. "
                "`upgrade` converts it as it is."
            )
        for option in ("from_dict", "from_langs"):
            if getattr(draft.options, option):
                draft.warn_idle(f"{draft.options.flag(option)} changes nothing: no tensor has a row for each symbol.")
    matched = _match_sides(draft, upgraded, sides)
    for side in sides:
        if side.bound and side.name not in draft.immovable:
            draft.immovable[side.name] = (
                f"{fold(side.bound, 2)} depend on the dictionary's order, and have no row for each symbol that "
                "could move, as adaptive embeddings have none. Use the file's dictionary."
            )
        elif draft.request.revise and len(sets := tasks.label_sets(draft.checkpoint.settings)) > 1:
            draft.immovable[side.name] = (
                f"{fold(side.movable)} has the rows of {len(sets)} dictionaries ({few(sets)}). Name the new ones in a "
                "training command after --."
            )
    _place_users_own(draft, structure, [(side, rows) for side, rows, _ in matched if side.name != LABELS])
    for side, rows, described in matched:
        described.tensors += side.movable
        if rows.is_identity:
            continue
        if side.name in draft.immovable:
            draft.refuse(UpgradeError(f"the dictionary differs from the file's, but {draft.immovable[side.name]}"))
            draft.explained.update(side.movable + side.bound)
        draft.weights.update({name: rows.apply(draft.weights[name]) for name in side.movable})
