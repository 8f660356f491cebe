"""Whether stock fairseq would load a checkpoint where it lies, by `load_model_ensemble_and_task` without overrides."""

from __future__ import annotations

import contextlib
import io
import pickletools
from collections.abc import Iterator, Mapping

from ..catalog import tasks
from ..catalog.family import LABELS
from ..catalog.forks import home_of
from ..catalog.rules.index import QUANTIZATION
from ..checkpoint.symbols import SPECIALS
from ..checkpoint.value import Checkpoint
from ..engine.model.data_files import is_gone, reads_files
from ..engine.model.model import Model, Reader, Standing
from ..errors import UpgradeError
from ..report import few
from ..storage.text import numbered_lines
from ..vocabulary.data_folder import as_data_folder, has_no_pair, stored_folder

# The rules that stock fairseq has no counterpart of, each with what happens there.
_LACKS = {
    QUANTIZATION: "stock has no place for product-quantized layers",
    "rename-unequal-attention": "stock does not know the old names of attention projections of unequal widths",
    "keep-final-norm": "stock would silently drop the final layer norm",
}
_PLAIN = ("collections OrderedDict", "torch ", "torch._utils ", "__builtin__ set", "_codecs encode")


def holds_objects(source: Checkpoint) -> bool:
    """True if `torch.load` opens the file only with `weights_only=False`, which is not the default from 2.6 on."""
    file = source.files[0]
    if (pickled := next((region for region in file.regions if region.name == "data.pkl"), None)) is None:
        return bool(source.settings)
    instructions = pickletools.genops(io.BytesIO(file.read(pickled.start, pickled.length)))
    return any(
        kind.name in ("STACK_GLOBAL", "FRAME") or (kind.name == "GLOBAL" and not str(name).startswith(_PLAIN))
        for kind, name, _ in instructions
    )


def _lines(path: str) -> int:
    return sum(1 for _ in numbered_lines(path))


def _languages(model: Model) -> int:
    settings, task = model.stored, model.task
    if not task.has_languages or (task.switch and not settings.get(task.switch)):
        return 0
    codes = tasks.listed(settings.get("langs")) if task.langs else []
    if not codes and task.langs and settings.get("lang_dict"):
        codes = [line for _, line in numbered_lines(settings["lang_dict"])]
    return len(tasks.with_blocks(codes or tasks.paired_languages(settings), settings))


def _data_problems(source: Checkpoint, model: Model) -> Iterator[str]:
    key, folder = stored_folder(model.stored)
    data = as_data_folder(folder, source, model.stored)
    if data is None or not reads_files(source, model.task):
        return
    gone = [name for name in (*data.changes, "lang_dict") if "dict" in name and is_gone(model.stored.get(name))]
    if has_no_pair({**model.stored, **data.changes}, model.task):
        yield f"it stores no language pair, and its stored {key} ({folder}) shows none"
    elif data.lacking or gone:
        yield f"its task reads {model.stored[gone[0]] if gone else data.lacking[0]}, which is not here"
    else:
        for side, names in model.structure.by_side(model.weights).items():
            if side != LABELS and side in data.dictionaries and not model.task.sized_by:
                added = len(SPECIALS) + len(model.task.lead) + _languages(model) + len(model.task.tail)
                built, rows = added + _lines(data.dictionaries[side]), model.weights[names[0]].shape[0]
                # BART's own method removes the row of <mask> for a task that has none.
                spare = "bart" in str(model.stored.get("arch")) and not model.task.tail
                if rows != built and not (spare and rows == built + 1):
                    yield f"its task builds {built} {side} rows, and the file has {rows}"
                    return


def stock_problems(source: Checkpoint, model: Model, rules: Mapping[str, object], reader: Reader) -> Iterator[str]:
    """Yield each reason why stock fairseq would stop at the file, or would compute something else from it."""
    if not source.form.startswith("torch") or len(source.files) > 1:
        yield f"stock reads one torch file, not {source.form}"
        return
    if not model.stored:
        yield "it stores no settings to build a model from"
        return
    for kind, word in (("arch", "architecture"), ("task", "task")):
        name = model.settings.get(kind)
        if name and not reader.registers(kind, name):
            yield f"its {word} {name} needs {home_of(name) or 'the --user-dir that defines it'}"
    if stale := model.found(Standing.DROPPED, Standing.MOVED, Standing.STOPS, Standing.LACKING):
        yield f"stock has no setting {few([each.place for each in stale], 4)}"
    if model.changed:
        yield f"the stored {few(list(model.changed), 4)} must be repaired"
    if model.unfound:
        yield f"its stored {model.unfound.path} is not here"
    yield from (_LACKS[rule] for rule in rules if rule in _LACKS)
    with contextlib.suppress(UpgradeError):  # the plan names what is wrong with a dictionary
        yield from _data_problems(source, model)
