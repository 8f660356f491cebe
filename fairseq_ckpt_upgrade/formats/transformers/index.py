"""Every table, and which of them serves a folder or a checkpoint."""

from __future__ import annotations

from collections.abc import Collection

from ...catalog.registered import REGISTERED_NAMES
from ...catalog.sizes import Settings
from ...catalog.structure import Structure
from ...errors import UpgradeError
from . import bart, classifiers, ctc, language_models, mms, nllb_moe, roberta, speech_to_text, wav2vec2, wavlm
from .config import misfits
from .jobs import Export
from .table import Table

# A class with a head stands before the one without. Of tables that fit equally, the first is taken.
TABLES: list[Table] = [
    nllb_moe.NllbMoe(),
    classifiers.Bart(),
    classifiers.MBart(),
    bart.Fsmt(),
    bart.M2M100(),
    bart.Bart(),
    bart.MBart(),
    bart.Pegasus(),
    classifiers.XlmRoberta(),
    classifiers.Roberta(),
    classifiers.XlmRobertaXl(),
    classifiers.PreLayerNorm(),
    roberta.XlmRoberta(),
    roberta.Roberta(),
    roberta.XlmRobertaXl(),
    roberta.PreLayerNorm(),
    language_models.Xglm(),
    language_models.Opt(),
    language_models.BioGpt(),
    mms.Mms(),
    ctc.Wav2Vec2(),
    wav2vec2.Pretraining(),
    wav2vec2.Wav2Vec2(),
    ctc.Hubert(),
    wav2vec2.Hubert(),
    wavlm.WavLm(),
    speech_to_text.Speech2Text(),
]


def table_of(config: Settings, names: Collection[str] = ()) -> Table:
    """Return the table for a folder with these tensors."""
    kind = config.get("model_type")
    if not (tables := [table for table in TABLES if table.kind == kind]):
        raise UpgradeError(f"its model_type is {kind}, and we convert {', '.join(sorted({t.kind for t in TABLES}))}.")
    return next((table for table in tables if table.mark in names), tables[-1])


def table_for(job: Export) -> Table:
    """Return the table that fits the checkpoint best."""
    structure = Structure(job.checkpoint.weights)
    # A fork has the class of the family that it builds on only if it is read as that one.
    as_stock = job.settings.get("arch") in REGISTERED_NAMES["arch"] and structure.name
    name = structure.main and structure.main.name
    tables = [t for t in TABLES if t.family.name == name] or [t for t in TABLES if t.family.name == as_stock]
    if not (tables := [t for t in tables if t.serves(job)]):
        what = job.settings.get("arch") or (structure.main.name if structure.main else "kind")
        raise UpgradeError(f"transformers has no class for a model of its architecture ({what}).")
    before = job.foreign.get("config", {}).get("model_type")
    # Only a class with a head can hold one, so that counts before the misfits.
    return min(tables, key=lambda t: (not t.mark, len(misfits(t, job.settings)), t.kind != before, not t.suits(job)))
