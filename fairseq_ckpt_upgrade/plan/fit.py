"""The check: every tensor of the model has one source, and every tensor of the file one use."""

from __future__ import annotations

import fnmatch
import shlex
from collections.abc import Collection, Sequence

from ..checkpoint import is_bookkeeping
from ..checkpoint.duplicates import copied_from
from ..checkpoint.tensors import LazyTensor, Weights
from ..checkpoint.ties import shared_storage
from ..report import few, fold
from . import flags
from .draft import Draft
from .target import Initial, Target

_LENGTHS = ("max_positions", "max_source_positions", "max_target_positions")
_SHARING = ("share_all_embeddings", "share_decoder_input_output_embed", "untie_weights_roberta")


def _keeps_own(name: str, tensor: LazyTensor, target: Target) -> bool:
    """Whether a method answered with the model's own tensor."""
    source = tensor.runs[0].source if len(tensor.runs) == 1 else None
    return (
        isinstance(source, Initial)
        and source.name == target.first_name(name)
        and tensor.shape == target.tensors[name].shape
    )


def _globs(names: Sequence[str], others: Collection[str]) -> str:
    """Few globs that match `names` and none of `others`, quoted for a shell."""
    globs: list[str] = []
    for name in names:
        if not any(fnmatch.fnmatchcase(name, glob) for glob in globs):
            parts = name.split(".")
            starred = ["*" if part.isdigit() else part for part in parts]
            options = [".".join(form[:n]) + ".*" for n in range(1, len(parts)) for form in (starred, parts)]
            globs.append(next((g for g in [*options, ".".join(starred)] if not fnmatch.filter(others, g)), name))
    return shlex.quote(",".join(globs))


def _differing_flags(draft: Draft, target: Target, as_read: Weights) -> tuple[flags.Flags, flags.Flags]:
    shapes = {name: tensor.shape for name, tensor in as_read.items()}
    file = flags.model_flags(shapes, shared_storage(as_read), draft.checkpoint.settings)
    model = flags.model_flags({name: spec.shape for name, spec in target.tensors.items()}, target.ties, target.settings)
    return flags.differences(file, model), model


def fit(draft: Draft, target: Target, as_read: Weights) -> Weights:
    """The file's tensor for each name of the model that has one. `as_read` is from before the model's methods."""
    from ..checkpoint.arrays import largest_difference

    weights, options, report = draft.weights, draft.options, draft.report
    groups: dict[str, list[str]] = {}
    for name in target.tensors:
        if not copied_from(name, target.tensors):
            groups.setdefault(target.first_name(name), []).append(name)
    may_be_new = draft.matching("allow_new", target.tensors)
    may_be_unused = draft.matching("allow_unused", [*weights, *draft.attachments])
    fitted: Weights = {}
    missing: list[str] = []
    misshapen: list[str] = []
    untied: list[str] = []
    for first, names in groups.items():
        spec = target.tensors[first]
        present = [name for name in names if name in weights and not _keeps_own(name, weights[name], target)]
        skipped = [name for name in names if name in draft.skipped and name not in weights]
        if first.endswith("_float_tensor"):  # it only carries a dtype, and holds whatever was in memory
            fitted[first] = LazyTensor.zeros(spec.dtype, spec.shape)
        elif draft.explained.intersection(names):
            continue
        elif present and skipped:
            draft.problems.append(
                f"{options.flag('skip')} splits a tie: {few(skipped)} and {few(present)} are one parameter in the "
                "model. Skip all of them or none."
            )
        elif not present:
            if not is_bookkeeping(first):
                allowed = skipped or may_be_new.intersection(names) or any(name in weights for name in names)
                (report.new if allowed else missing).extend(names)
        elif wrong := [name for name in present if weights[name].shape != spec.shape]:
            misshapen += wrong
        elif unequal := [
            n for n in present[1:] if largest_difference(weights[present[0]], weights[n], stop_early=True)
        ]:
            untied += [present[0], *unequal]
        else:
            fitted.update(dict.fromkeys(names, weights[present[0]]))
    used = set(fitted.values())
    extra = [
        name
        for name, tensor in weights.items()
        if name not in target.tensors and not is_bookkeeping(name) and tensor not in used
    ]
    extra += list(draft.attachments)
    report.unused += [name for name in extra if name in may_be_unused]
    unused = [name for name in extra if name not in may_be_unused]
    _report_separated(draft, target, fitted)

    differing, model = _differing_flags(draft, target, as_read)
    if not untied:  # a model may have separate copies of what the file ties
        differing = {key: value for key, value in differing.items() if key not in _SHARING}
    if options.resize_positions:
        differing = {key: value for key, value in differing.items() if key not in _LENGTHS}
    explains = (missing or unused or misshapen or untied) and any(
        key not in flags.SHAPELESS or key.endswith("before") for key in differing
    )
    if explains:
        if any(key in _LENGTHS for key in differing):
            draft.problems.append(
                "the file's learned positions have another length. Build the model with that length, or pass "
                f"{options.flag('resize_positions')}."
            )
        draft.problems.append(f"the command builds another model than the file holds: {flags.advice(differing, model)}")
    elif shapeless := {key: value for key, value in differing.items() if key in flags.SHAPELESS}:
        report.warnings.append(
            f"The command computes something else from the same weights: {flags.advice(shapeless, model)}"
        )
    if misshapen:
        first = misshapen[0]
        fix = (
            ""
            if explains
            else f" Build the file's model, or start them anew: {options.flag('skip')} {_globs(misshapen, fitted)}"
        )
        draft.problems.append(
            f"{len(misshapen)} tensors have other shapes: {first} is {list(weights[first].shape)} in the file "
            f"and {list(target.tensors[first].shape)} in the "
            f"model{'; also ' + fold(misshapen[1:], 2) if misshapen[1:] else ''}.{fix}"
        )
    if untied:
        draft.problems.append(
            f"{few(untied)} are one parameter in the model, but differ in the file. Build the model without that tie."
        )
    if missing:
        draft.problems.append(
            f"the file lacks {fold(missing, 4)}. If they are meant to be new, pass {options.flag('allow_new')} "
            f"{_globs(missing, [*fitted, *misshapen, *draft.explained])}"
        )
    if unused:
        kept = [name for name in weights if name in target.tensors]
        draft.problems.append(
            f"the model has no place for {fold(unused, 4)}. To leave them out, pass {options.flag('allow_unused')} "
            f"{_globs(unused, kept)}"
        )
    return {name: fitted[name] for name in target.tensors if name in fitted}


def _report_separated(draft: Draft, target: Target, fitted: Weights) -> None:
    learned = {name: tensor for name, tensor in fitted.items() if not is_bookkeeping(name)}
    for alias, name in shared_storage(learned).items():
        if target.first_name(alias) != target.first_name(name) and alias not in target.ties:
            draft.report.warnings.append(
                f"Tying differs: {alias} is {name} in the file, and a separate parameter here. It starts as a copy."
            )
