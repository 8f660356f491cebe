"""Why a file does not fit a model, and what to do. Flags that are printed as the fix give an exact load."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection
from typing import NamedTuple

from ...catalog.conventions import LENGTHS, POSITIONS
from ...catalog.families.heads import HEADS
from ...catalog.family import pattern
from ...catalog.renamed import todays_architecture
from ...catalog.settings.setting import COMPUTING, STRUCTURAL
from ...catalog.structure import Structure, kind_of_setting
from ...checkpoint.settings import as_envelope, read_settings
from ...checkpoint.ties import shared_storage
from ...errors import sentence
from ...report import few, fold, globs_for
from ...tensors.lazy import Weights
from ..model import flags
from ..model.model import Standing
from .request import Draft
from .target import Target


class Misfits(NamedTuple):
    missing: list[str]
    unused: list[str]
    misshapen: list[str]
    untied: list[str]


def _by_flags(draft: Draft, target: Target, as_read: Weights, structure: Structure, misfits: Misfits) -> bool:
    """Whether other flags would build the file's model."""
    options = draft.options
    shapes = {name: tensor.shape for name, tensor in as_read.items()}
    file = structure.settings(shapes, shared_storage(as_read), draft.model.stored)
    shapes = {name: spec.shape for name, spec in target.tensors.items()}
    built, main = Structure(shapes), structure.main
    if main and not main.measurable and built.main is not main:
        return False
    model, hydra = built.settings(shapes, target.ties, target.settings), bool(main and main.hydra)
    model.update({key: model.get(key) or target.settings.get(key) for key in LENGTHS})  # sinusoids show none
    # A model may have separate copies of what the file ties.
    sharing = tuple(tie.when for tie in structure.main.ties) if structure.main else ()
    ignored = sharing * (not misfits.untied) + LENGTHS * options.resize_positions
    differing = {key: value for key, value in flags.differences(file, model).items() if key not in ignored}
    shapeless = {key: value for key, value in differing.items() if kind_of_setting(key, structure.name) == COMPUTING}
    if not (any(misfits) and any(key not in shapeless or key.endswith("before") for key in differing)):
        if shapeless and target.settings:
            draft.report.warnings.append(
                f"The command computes something else from the same weights: {flags.advice(shapeless, model, hydra)}"
            )
        return False
    if any(key in LENGTHS for key in differing):
        draft.problems.append(
            "the file's learned positions have another length. Build the model with that length, or pass "
            f"{options.flag('resize_positions')}."
        )
    advice = flags.advice(differing, model, hydra)
    draft.problems.append(f"the command builds another model than the file holds: {advice}")
    return True


def _by_settings(draft: Draft, target: Target, misshapen: list[str]) -> list[str]:
    """Return the stored sizes that this run has otherwise, for a model whose flags we don't know."""
    idle = () if any(map(POSITIONS.fullmatch, misshapen)) else (*LENGTHS, "tokens_per_sample")
    return [
        f"{key} is {value} in the file and {target.settings[key]} here"
        for key, value in draft.checkpoint.settings.items()
        if kind_of_setting(key, None) in (STRUCTURAL, None) and value and target.settings.get(key) is not None
        if str(value) != str(target.settings[key]) and key not in idle and not isinstance(value, (dict, Namespace))
    ]


def _warn_of_other_behaviour(draft: Draft, target: Target, structure: Structure) -> None:
    """Stored settings that no shape shows, and no flag of the command can match."""
    settings, warnings = draft.checkpoint.settings, draft.report.warnings
    found = draft.model.found(Standing.LACKING) if draft.request.action != "decode" else []
    lacking = [each for each in found if target.settings.get(each.key) != each.value]
    # A program builds its own model. And a finetune is the only way on for a feature that no fairseq has any more.
    removed = draft.request.action == "finetune" and all(each.needs.startswith("fairseq 0.") for each in lacking)
    if removed or draft.request.action == "load":
        warnings += map(sentence, draft.model.refusing(lacking))
    else:
        draft.problems += draft.model.refusing(lacking)
    for nested in structure.main.nested if structure.main else ():
        file, model = (read_settings(as_envelope(each.get(nested.settings))) for each in (settings, target.settings))
        if differing := [key for key in flags.differences(file, model) if kind_of_setting(key, None) == COMPUTING]:
            warnings.append(
                f"The command computes something else from the same weights: its {nested.path} has another "
                f"{few(differing)} than the file's pretrained model had. Name that one, or this file."
            )


def explain(draft: Draft, target: Target, as_read: Weights, fitted: Weights, misfits: Misfits) -> None:
    """An option that drops trained weights, or leaves random ones, is named only where that may be what was meant."""
    options, weights, settings = draft.options, draft.weights, draft.model.stored
    missing, unused, misshapen, untied = misfits
    structure = Structure(as_read)
    unknown = flags.why_unknown(structure, settings)
    _warn_of_other_behaviour(draft, target, structure)
    other_model = (unknown is None or not any(misfits)) and _by_flags(draft, target, as_read, structure, misfits)
    if (
        not other_model
        and (any(misfits) if unknown else misshapen)
        and (differing := _by_settings(draft, target, misshapen))
    ):
        draft.problems.append(f"the command builds another model than the file holds: {few(differing)}.")
        other_model = True
    arch = todays_architecture(settings.get("arch"))
    other_arch = bool(unused and arch and not draft.model.as_stock and target.settings.get("arch") not in (None, arch))
    # Tensors under other names are the file's own kind of layer, which no option turns into the model's.
    replaced = bool(missing and unused)
    if any(misfits) and not other_model and (replaced or other_arch):
        needs = f"it is a {arch}, and needs that --arch, with the --user-dir that defines it if fairseq doesn't."
        draft.problems.append(needs if other_arch else unknown or "it needs the model code that it was trained with.")
    meant = not (other_model or replaced or (draft.request.action == "decode" and not draft.model.as_stock))

    def offer(text: str, option: str, names: list[str], others: Collection[str]) -> str:
        globs = ",".join([*getattr(options, option), *globs_for(names, others)])
        return f" {text} {options.setting(draft.model.read_as, {option: globs})}" if meant else ""

    if misshapen:
        first, also = misshapen[0], f"; also {fold(misshapen[1:], 2)}" if misshapen[1:] else ""
        heads = all(map(pattern(HEADS).fullmatch, misshapen))
        fix = offer("Only if they are meant to start anew, pass", "skip", misshapen, fitted) * (heads or not unknown)
        draft.problems.append(
            f"{len(misshapen)} tensors have other shapes: {first} is {list(weights[first].shape)} in the file and "
            f"{list(target.tensors[first].shape)} in the model{also}."
            + ("" if other_model else f" Build the file's model.{fix}")
        )
    if untied:
        draft.problems.append(
            f"{few(untied)} are one parameter in the model, but differ in the file. Build the model without that tie."
        )
    if missing:
        fix = offer("If they are meant to be new, pass", "allow_new", missing, [*fitted, *misshapen, *draft.explained])
        draft.problems.append(f"the file lacks {fold(missing, 4)}.{fix}")
    if unused:
        kept = [name for name in weights if name in target.tensors]
        fix = offer("Only if you mean to discard them, pass", "allow_unused", unused, kept)
        draft.problems.append(f"the model has no place for {fold(unused, 4)}.{fix}")
