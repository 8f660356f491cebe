"""The step that gives every tensor with a row per symbol the target's rows."""

from __future__ import annotations

from collections.abc import Mapping

from ..checkpoint.symbols import Vocabulary
from ..checkpoint.tensors import LazyTensor
from ..errors import UpgradeError
from ..report import RowReport, few, fold
from ..vocabulary import matrices
from ..vocabulary.evidence import Established, Inquiry
from ..vocabulary.rows import RowMap, copies_in
from ..vocabulary.text_files import read_dictionary
from . import flags
from .draft import Draft


def _groups(draft: Draft, file_sides: Mapping[LazyTensor, str], unmoved: set[str]) -> dict[tuple[str, str], list[str]]:
    """Tensors by their side in the file and in the target, which renaming can make differ."""
    target = draft.request.target
    groups: dict[tuple[str, str], list[str]] = {}
    for name, tensor in sorted(draft.weights.items(), key=lambda item: not matrices.is_by_symbol(item[0])):
        side = matrices.side_of(name)
        sides = (side if name in unmoved else file_sides.get(tensor, side), side)
        if not tensor.shape:
            continue
        if target is None:
            chosen = matrices.is_by_symbol(name)
        else:
            spec, vocabulary = target.tensors.get(name), target.vocabularies.get(side)
            chosen = spec is not None and vocabulary is not None and spec.shape[:1] == (len(vocabulary),)
            chosen = chosen and (matrices.is_by_symbol(name) or matrices.may_be_by_symbol(name))
        known = groups.get(sides)
        if chosen and (not known or draft.weights[known[0]].shape[0] == tensor.shape[0]):
            groups.setdefault(sides, []).append(name)
    return groups


def _check_decodable(draft: Draft, rows: RowMap) -> None:
    stored = flags.command_line(flags.task_flags(draft.checkpoint.settings, rows.source))
    advice = f"Decode with the dictionary and the flags that it was trained with: {stored}"
    if invented := rows.invented():
        raise UpgradeError(f"the file has no row for {few(invented)}, and decoding never invents one. {advice}")
    if rows.source.languages and not rows.target.languages and set(rows.source.languages) <= set(rows.dropped):
        raise UpgradeError(
            f"the file has {len(rows.source.languages)} language rows and this task has none, so its output would be "
            f"nonsense. {advice}"
        )


def _describe(rows: RowMap, side: str, found: Established) -> RowReport:
    added = {symbol: rows.starts[row].label for row, symbol in rows.added.items()}
    moved = rows.moved
    kept = len(rows.target) - moved - len(added)
    return RowReport([side], [], found.evidence, len(rows.source), len(rows.target), kept, moved, added, rows.dropped)


def _check_unmappable(draft: Draft) -> None:
    """Adaptive embeddings have no single matrix, so a changed dictionary can only be noticed."""
    target, provenance, given = draft.request.target, draft.checkpoint.provenance, draft.options.from_dict
    if target is None or not any(
        ".adaptive_softmax." in name or ".embed_tokens.embeddings." in name for name in draft.weights
    ):
        return
    wanted = target.vocabularies.get("target")
    known = provenance.vocabularies.get("target") if provenance else None
    known = known or (Vocabulary.of_symbols(read_dictionary(given[-1])) if given else None)
    moved = any(
        rows.moved or rows.added or rows.dropped for rows in draft.report.vocabularies if "target" in rows.sides
    )
    if moved or (wanted and known and known.words and known.words != wanted.words):
        draft.problems.append(
            "the dictionary differs from the file's, and the rows of adaptive embeddings can't be moved. Use the "
            "file's dictionary."
        )


def match_rows(draft: Draft, file_sides: Mapping[LazyTensor, str], unmoved: set[str], upgraded_names: set[str]) -> None:
    request, options, report = draft.request, draft.options, draft.report
    copies, copied = copies_in(options), set()
    done: dict[tuple[LazyTensor, Vocabulary | None], tuple[RowMap, RowReport, Established]] = {}
    for (file_side, side), names in _groups(draft, file_sides, unmoved).items():
        wanted = request.target.vocabularies[side] if request.target else request.new_words(side)
        key = (draft.weights[names[0]], wanted)
        try:
            if key in done:
                done[key][1].sides.append(side)
            else:
                found = Inquiry(
                    draft.checkpoint, upgraded_names, file_side, key[0].shape[0], options, wanted, request.target_lists
                ).establish()
                source = found.vocabulary
                rows = RowMap(source, request.revise(side, source) if request.revise else wanted or source)
                if request.action == "decode":
                    _check_decodable(draft, rows)
                copied |= rows.choose_starts(options, copies)
                done[key] = rows, _describe(rows, side, found), found
                report.vocabularies.append(done[key][1])
                report.warnings += [
                    warning for warning in found.warnings + rows.warnings if warning not in report.warnings
                ]
        except UpgradeError as error:
            if request.target or request.revise or options.from_dict or options.from_langs:
                draft.refuse(error)
                draft.explained.update(names)
            else:  # no row changes, so no evidence is needed
                report.notes.append(f"The symbols of {fold(names)} are not known, and are not recorded.")
            continue
        rows, described, found = done[key]
        described.tensors += names
        draft.vocabularies[side] = rows.target
        if found.dictionary:
            draft.dictionaries[side] = found.dictionary
        if not rows.is_identity:
            draft.weights.update({name: rows.apply(draft.weights[name]) for name in names})
    _check_unmappable(draft)
    if not draft.problems:
        flag = options.flag("copy_rows")
        for new in sorted(copies.keys() - copied):
            draft.warn_idle(f"{flag} {new}={copies[new]} matches nothing: {new} is not a new symbol.")
