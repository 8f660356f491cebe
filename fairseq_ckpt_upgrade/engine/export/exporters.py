"""The forms of `export --to`. To add one, write its `check` and `files`, and list it in `EXPORTERS`."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

from ...catalog.duplicates import copied_from, with_duplicates
from ...catalog.family import LABELS
from ...checkpoint.joined import JOINED_KEY
from ...checkpoint.objects import StoredDictionary
from ...checkpoint.scales import is_scaled
from ...checkpoint.value import Checkpoint, OptimizerState, UnnamedState
from ...errors import UpgradeError, import_extra, sentence
from ...formats import safetensors_file
from ...formats.ctranslate2 import folder as ctranslate2
from ...formats.ctranslate2.settings import MAPPED
from ...formats.dcp.reader import METADATA
from ...formats.fairseq_file.shards import Disk
from ...formats.transformers import finding, tokenizer
from ...formats.transformers.folder import fit, to_transformers
from ...formats.transformers.index import TABLES
from ...formats.transformers.jobs import CONFIG, GENERATION, Export
from ...formats.transformers.mms import ADAPTER_FILE
from ...report import Report, few
from ...sources.folders import DICTIONARY_NAME
from ...storage.atomic import Destination, Part
from ...storage.inputs import blaming
from ...tensors.lazy import Weights
from ...vocabulary.text_files import read_yaml
from ..model import as_stock
from ..model.identify import as_described
from ..model.nested import held_settings, nested_in
from ..model.task_files import CONFIG_YAML, MODEL, language_settings, languages_text, write_files
from ..plan.make import Plan, make_plan
from ..plan.request import Request
from .companions import Neighbours, task_files_of, with_companions
from .conversion import with_changed
from .fairseq_files import torch_files, without_dictionaries
from .job import Job
from .new_vocabulary import require_words
from .output import Output
from .publishing import for_publishing

# The name that `from_pretrained` looks for.
_TOKENIZER = "sentencepiece.bpe.model"


class Files(NamedTuple):
    """A folder's content."""

    # The small files by name, what writes the weights, and their size.
    small: Mapping[str, bytes]
    parts: Sequence[Part]
    nbytes: int
    # The file by which the others are found, and whether a name is part of this form's weights.
    key: str
    is_weights: Callable[[str], bool]
    # The other files that were read for it.
    read: Sequence[str] = ()
    # Names that the form's readers would take for a part of it.
    claimed: Collection[str] = ()


class Exporter(NamedTuple):
    # Raises UpgradeError, or returns the model's class in the other library, if it has one. It reads no tensor.
    check: Callable[[Plan], Any]
    files: Callable[[Plan, Job], Files]
    # If another library computes with it, the settings that it may follow. We must then know all the model's settings.
    follows: Collection[str] = ()
    keeps_optimizer: bool = False
    # The options of `export` that only some forms take.
    takes: tuple[str, ...] = ()

    def problems(self, plan: Plan) -> tuple[str | None, list[str]]:
        """Return the class, and all that stands in the way."""
        if self.follows and (model := as_described(plan.model)) is not plan.model:
            try:
                plan = make_plan(model, Request("convert", uses_symbols=True, only_shown=True))
            except UpgradeError as error:
                return None, list(error.problems)
        unexplained = as_stock.unexplained(plan.model, self.follows) if self.follows else []
        try:
            return self.check(plan), unexplained
        except UpgradeError as error:
            return None, [*error.problems, *unexplained]


def _check_dcp(plan: Plan) -> None:
    if isinstance(state := plan.result.optimizer, UnnamedState):
        raise UpgradeError(f"its optimizer state has no names: {state.reason} Pass --weights-only.")


def _dcp(plan: Plan, job: Job) -> Files:
    import_extra("torch.distributed.checkpoint", "dcp")
    from ...formats.dcp.writer import Contents

    result, state = with_companions(plan.result, {}), plan.result.optimizer
    if job.command:  # the installed fairseq's model asks for its duplicates
        result = dataclasses.replace(result, weights=with_duplicates(result.weights, plan.model_names, {}))
    elif isinstance(state, OptimizerState):
        entries = {name: entry for name, entry in state.entries.items() if not copied_from(name, result.weights)}
        result = dataclasses.replace(result, optimizer=dataclasses.replace(state, entries=entries))
    if result.ema:
        plan.report.carried.remove("EMA weights")
        plan.report.reset.append("EMA weights")
    if isinstance(state, OptimizerState) and any(map(is_scaled, state.entries.values())):
        plan.report.notes.append("The moments were changed to their true values: torch's optimizers have no scales.")
    contents = Contents(result)
    return Files({}, [contents.write], contents.nbytes, METADATA, lambda name: name.endswith((METADATA, ".distcp")))


def _tensors(weights: Weights, checkpoint: Checkpoint, small: Mapping[str, bytes]) -> Files:
    parts, key = safetensors_file.write_tensors(weights, with_companions(checkpoint, small))
    return Files(small, parts, sum(tensor.nbytes for tensor in weights.values()), key, safetensors_file.is_part)


def _safetensors(plan: Plan, job: Job) -> Files:
    untied = {name: tensor for name, tensor in plan.result.weights.items() if name not in plan.result.ties}
    return _tensors(untied, for_publishing(plan), {})


def _data_config(plan: Plan) -> tuple[dict[str, Any] | None, list[str]]:
    """Return what the task's YAML file says, if it has one, and the file that was read."""
    path = plan.model.data.config if plan.model.data else None
    return (read_yaml(path), [path]) if path and os.path.isfile(path) else (None, [])


def _check_transformers(plan: Plan) -> str:
    unseen = Report(plan.result.path, "", "convert")
    return fit(Export(plan.result, plan.vocabularies, unseen, data_config=_data_config(plan)[0])).model


def _transformers(plan: Plan, job: Job) -> Files:
    if job.sentencepiece_model or job.bpe_codes:
        require_words(plan.vocabularies.get("source") or plan.vocabularies.get("target"))
    published = for_publishing(plan)
    found = plan.result.with_settings(plan.model.data.changes if plan.model.data else {})
    found = dataclasses.replace(found, provenance=published.provenance)
    folder = Export(found, plan.vocabularies, plan.report, job.sentencepiece_model, job.bpe_codes)
    folder.data_config, folder.inputs = _data_config(plan)
    to_transformers(folder)
    texts = {name: json.dumps(data, indent=2, sort_keys=True) + "\n" for name, data in folder.documents.items()}
    small = {**{name: text.encode() for name, text in texts.items()}, **folder.files}
    recorded = published.with_record(foreign={"spare": folder.spare} if folder.spare else {})  # the folder has the rest
    kept = {key: value for key, value in recorded.trainer_state.items() if key not in folder.taken}
    files = _tensors(folder.weights, dataclasses.replace(recorded, trainer_state=kept), small)
    beside = [functools.partial(safetensors_file.write_file, *each, {"format": "pt"}) for each in folder.beside.items()]
    nbytes = files.nbytes + sum(tensor.nbytes for each in folder.beside.values() for tensor in each.values())
    claimed = (GENERATION, *tokenizer.FILES)
    return Files(small, [*files.parts, *beside], nbytes, CONFIG, _is_of_transformers, folder.inputs, claimed)


def _is_of_transformers(name: str) -> bool:
    return safetensors_file.is_part(name) or bool(ADAPTER_FILE.fullmatch(name))


def _check_ctranslate2(plan: Plan) -> str:
    return "Translator" if ctranslate2.fit(plan.result, plan.vocabularies).translates else "Generator"


def _ctranslate2(plan: Plan, job: Job) -> Files:
    import_extra("ctranslate2", "ctranslate2")
    from ...formats.ctranslate2.writing import write

    folder = ctranslate2.fit(plan.result, plan.vocabularies, job.quantization or job.dtype or "float32")
    plan.report.notes.append(f"Call it with the dictionary's pieces: {folder.call.text}")
    # CTranslate2 runs no tokenizer, so the one that the user names is only kept with the model.
    tokenizers = Export(plan.result, plan.vocabularies, plan.report, job.sentencepiece_model, job.bpe_codes)
    small = {}
    if option := finding.named_option(tokenizers):
        for side, each in zip(folder.symbols, finding.named(tokenizers, option, dict.fromkeys(folder.symbols, "en"))):
            small[f"{side}.{'codes' if job.bpe_codes else 'spm'}"] = Path(each.path).read_bytes()
        plan.report.notes.append(f"The tokenizer was copied to {' and '.join(small)}.")
    parts, nbytes = [functools.partial(write, folder)], sum(folder.sizes().values())
    return Files(small, parts, nbytes, ctranslate2.MODEL, ctranslate2.FILES.__contains__, tokenizers.inputs)


def _check_fairseq(plan: Plan) -> None:
    if lacking := plan.model.lacking_pretrained:
        raise UpgradeError(*lacking)
    for side in plan.model.structure.by_side(plan.result.weights).keys() - {LABELS}:
        if side in plan.unknown:
            raise UpgradeError(*plan.unknown[side][1])
        if side in plan.vocabularies:
            require_words(plan.vocabularies[side])


def fairseq_folder(plan: Plan, job: Job, counts: Mapping[str, int], pieces: bytes | None = None) -> Files:
    """Return `model.pt` with all that its task reads, so that stock fairseq loads it wherever the folder is."""
    made, known = task_files_of(plan, counts), plan.vocabularies.get("target")
    if CONFIG_YAML in made.lacking:
        raise UpgradeError(f"its task reads {made.settings.get(made.task.config)}. Put that file beside it.")
    plan.report.warnings += map(sentence, plan.model.obstacles)
    plan.report.warnings += [
        f"Its task also reads {name}, which was not found. Add that file." for name in made.lacking
    ]
    small = {
        **made.files,
        **({_TOKENIZER: pieces} if pieces else {}),
        **({"langs.txt": languages_text(known)} if known and known.codes else {}),
    }
    changes = {**made.settings_for("."), **language_settings(made.settings, known)}
    result = with_companions(for_publishing(with_changed(plan, changes)), small)
    if (nested := nested_in(result)) and not held_settings(result, nested) and result.settings.get(nested.path):
        plan.report.warnings.append(
            f"It also needs the file {result.settings[nested.path]}. Copy that into the folder."
        )
    # A program loads a speech encoder by its file alone, so the task's state holds its dictionary too.
    key = "dictionaries" if made.task.sized_by in result.weights else "target_dictionary"
    if made.task.alphabet and known and known.words and not result.task_state.get(key):
        held = StoredDictionary.of_length().with_symbols(known.symbols)
        result = result.with_state(task_state={**result.task_state, key: [held] if key == "dictionaries" else held})
    state = {name: value for name, value in result.trainer_state.items() if name != JOINED_KEY}
    plan = plan.with_result(dataclasses.replace(result, trainer_state=state))
    parts, nbytes = torch_files(without_dictionaries(plan, ["dictionaries"]) if job.plain else plan, job, MODEL)
    plan.report.notes.append(f"The folder has {few([MODEL, *small])}.")
    return Files(small, list(parts.values()), nbytes, MODEL, MODEL.__eq__, made.read)


def _fairseq(plan: Plan, job: Job) -> Files:
    plan.report.notes.append(f"Dropped from extra_state: {', '.join(map(str, plan.result.extra_state))}.")
    result = dataclasses.replace(plan.result, layout=None).with_state(extra_state={"train_iterator": {"epoch": 1}})
    if result.settings.get("ddp_backend") == "fully_sharded":
        result = result.with_settings({"ddp_backend": "no_c10d"})
    pieces = None
    if path := job.sentencepiece_model:
        with blaming(path):
            pieces = Path(path).read_bytes()
    return fairseq_folder(plan.with_result(result), job, {}, pieces)


EXPORTERS = {
    "dcp": Exporter(_check_dcp, _dcp, keeps_optimizer=True),
    "safetensors": Exporter(lambda plan: None, _safetensors),
    "transformers": Exporter(
        _check_transformers, _transformers, {key for table in TABLES for key in table.honoured}, takes=finding.OPTIONS
    ),
    "ctranslate2": Exporter(_check_ctranslate2, _ctranslate2, MAPPED, takes=(*finding.OPTIONS, "quantization")),
    "fairseq": Exporter(_check_fairseq, _fairseq, takes=("sentencepiece_model", "plain")),
}


def require(form: str, plan: Plan) -> None:
    """Refuse a model that the form can't hold, and name the forms that can."""
    exporter = EXPORTERS[form]
    if not (problems := exporter.problems(plan)[1]):
        return
    if exporter.follows and (last := len(problems) - len(as_stock.unexplained(plan.model, exporter.follows))):
        able = [f"--to {name}" for name, each in EXPORTERS.items() if each.follows and not each.problems(plan)[1]]
        problems[last - 1] += f" Use {able[0]}." if able else " --to fairseq and --to safetensors take any model."
    raise UpgradeError(*problems)


def folder_output(plan: Plan, job: Job, files: Files) -> Output:
    """`--force` replaces a model of this form in the folder, with the files that were written with it, and no other."""
    folder, source = Path(job.output), plan.model.checkpoint.path
    if folder.is_dir() and os.path.isdir(source) and folder.samefile(source):
        raise UpgradeError("it is an input, and inputs are never replaced. Choose another output.", path=job.output)
    around, present = Neighbours(folder / files.key), set(Disk().names_in(job.output))
    ours = {name for name in around.listed if not around.is_shared(name)}
    strangers = [name for name in around.taken(files.small) if files.key not in present or around.is_shared(name)]
    # A tokenizer that the user has added stays, if it still fits.
    brings_one = (files.small.keys() & files.claimed) - {GENERATION}
    fits = around.record and around.record.vocabularies == plan.vocabularies and not brings_one
    strangers += [] if fits else sorted(present.intersection(files.claimed) - ours - files.small.keys())
    if strangers and (job.force or files.key not in present):
        raise UpgradeError(
            f"it has {few(strangers)}, which may belong to another model, and would be replaced or taken for this "
            "one's. Move that away, or choose another folder.",
            path=job.output,
        )
    small = files.small if files.key in present else around.new(files.small)
    ours.update(small)
    left = sorted(filter(DICTIONARY_NAME.fullmatch, present - ours - files.small.keys()))
    if left and files.key == MODEL:
        plan.report.warnings.append(f"{few(left)} were in the folder, and stay. They may not fit this model.")
    inputs = [*job.inputs([plan]), *files.read]
    destination = Destination.of_folder(
        job.output, files.key, lambda name: name in ours or files.is_weights(name), job.force, inputs
    )
    destination.nested = ours
    return Output(destination, plan.report, [plan], [*files.parts, functools.partial(write_files, small)], files.nbytes)
