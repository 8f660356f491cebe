"""FSMT: the transformer as WMT19 and most users train it, with norms after each block and sinusoidal positions."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...catalog.conventions import POSITION_OFFSET
from ...catalog.families.transformer import OUTPUT, SOURCE, TARGET
from ...checkpoint.symbols import Vocabulary
from ...tensors.lazy import Computed, LazyTensor
from .bart import POSITIONS, Bart, built_in, language_pair
from .generation import SEARCH, add_generation
from .jobs import GENERATION, Export, Import
from .table import installed_release

# How far a stored table of sines may be from ours. Half precision rounds them.
_ROUNDING = {"float32": 1e-3, "float64": 1e-3}
# The folder holds this many rows of them at most. The model computes more when a text needs them.
_MOST_POSITIONS = 1 << 14


def _sines(rows: int, width: int) -> bytes:
    """In float32 throughout, as both libraries compute them."""
    import numpy as np

    rates = np.exp(np.arange(width // 2, dtype="f4") * np.float32(-math.log(10000) / max(1, width // 2 - 1)))
    angles = np.arange(rows, dtype="f4")[:, None] * rates
    table = np.concatenate([np.sin(angles), np.cos(angles), np.zeros((rows, width % 2), "f4")], axis=1)
    table[1] = 0  # the padding's row
    return table.tobytes()


def _table(rows: int, width: int) -> LazyTensor:
    return LazyTensor.over(Computed(functools.partial(_sines, rows, width)), "float32", (rows, width))


class Fsmt(Bart):
    kind, model, architecture = "fsmt", "FSMTForConditionalGeneration", "transformer"
    always, learned, plain_tokenizer = built_in(False, False), False, ""
    defaults = {"scale_embedding": True, "tie_word_embeddings": False}
    embedding, may_untie = (f"model.{TARGET}", f"model.{SOURCE}", f"model.{OUTPUT}"), True
    saved_copies = 3  # release 4 loads it only with all of them

    def before_import(self, job: Import) -> None:
        """Releases before 5 always tie the decoder's two matrices, and save one."""
        saved = [job.left[name] for name in self.embedding[::2] if name in job.left]
        job.left.update({name: saved[0] for name in self.embedding[::2] if saved and name not in job.left})

    def on_import(self, job: Import) -> None:
        """transformers holds the sines as a parameter, which training there changes."""
        for name, stack, side in zip(POSITIONS, self.stacks, self.matrices):
            if (stored := job.left.pop(f"model.{name}", None)) is not None:
                from ...tensors.arrays import largest_difference

                if largest_difference(stored, _table(*stored.shape)) > _ROUNDING.get(stored.dtype, 1e-2):
                    job.weights[name], length = stored, stored.shape[0] - POSITION_OFFSET
                    job.settings.update({f"{stack}_learned_pos": True, f"max_{side}_positions": length})
                    job.checkpoint.notes.append(f"Training has changed {name}, so these positions are learned ones.")

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        source, target = map(str, job.config.get("langs") or self.matrices)
        return {"task": "translation", "source_lang": source, "target_lang": target}

    def completed(self, job: Export) -> dict[str, Any]:
        settings = super().completed(job)
        length = min(settings["max_source_positions"], _MOST_POSITIONS)
        return {**settings, "max_source_positions": length, "max_target_positions": length}

    def config_of(self, job: Export) -> dict[str, Any]:
        """With `use_cache`, a plain call of the model lets each position see the later ones."""
        sizes = {"src_vocab_size": job.shape(SOURCE)[0], "tgt_vocab_size": job.shape(TARGET)[0]}
        return {**super().config_of(job), **sizes, "langs": language_pair(job.settings), "use_cache": False}

    def on_export(self, job: Export) -> None:
        table = _table(job.settings["max_source_positions"] + POSITION_OFFSET, job.shape(SOURCE)[1])
        job.weights.update({f"model.{name}": table for name in POSITIONS})

    def add_files(self, job: Export) -> None:
        self.add_tokenizer(job, unasked=True)
        add_generation(job, **SEARCH)
        job.documents[GENERATION]["use_cache"] = True  # and without it, generate does that
        if installed_release() == "4":
            job.report.warnings.append(
                "Run this folder with transformers 5. Release 4 always ties the decoder's input and output, and from "
                "4.46 on its generate is wrong for FSMT."
            )
