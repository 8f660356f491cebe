"""The check: every tensor of the model has one source, and every tensor of the file one use."""

from __future__ import annotations

from ...catalog.duplicates import copied_from
from ...checkpoint.ties import same_values, shared_storage
from ...checkpoint.value import is_bookkeeping, learned
from ...report import few
from ...tensors.lazy import LazyTensor, Weights
from .advice import Misfits, explain
from .request import Draft
from .target import Initial, Target


def _keeps_own(name: str, tensor: LazyTensor, target: Target) -> bool:
    """Whether a method answered with the model's own tensor."""
    source = tensor.runs[0].source if len(tensor.runs) == 1 else None
    own = isinstance(source, Initial) and source.name == target.first_name(name)
    return own and tensor.shape == target.tensors[name].shape


def fit(draft: Draft, target: Target, as_read: Weights) -> Weights:
    """The file's tensor for each name of the model that has one. `as_read` is from before the model's methods."""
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
        elif unequal := [name for name in present[1:] if not same_values(weights[present[0]], weights[name])]:
            untied += [present[0], *unequal]
        else:
            fitted.update(dict.fromkeys(names, weights[present[0]]))
    used = set(fitted.values())
    extra = [name for name, tensor in learned(weights).items() if name not in target.tensors and tensor not in used]
    extra += [name for name in draft.attachments if not target.takes(name)]
    report.unused += [name for name in extra if name in may_be_unused]
    unused = [name for name in extra if name not in may_be_unused]
    _report_separated(draft, target, fitted)

    explain(draft, target, as_read, fitted, Misfits(missing, unused, misshapen, untied))
    return {name: fitted[name] for name in target.tensors if name in fitted}


def _report_separated(draft: Draft, target: Target, fitted: Weights) -> None:
    for alias, name in shared_storage(learned(fitted)).items():
        if target.first_name(alias) != target.first_name(name) and alias not in target.ties:
            draft.report.warnings.append(
                f"Tying differs: {alias} is {name} in the file, and a separate parameter here. It starts as a copy."
            )
