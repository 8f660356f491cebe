"""RoBERTa and BART with a classification head."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ...catalog.family import LABELS
from ...catalog.sizes import Settings, Shapes
from ...checkpoint.symbols import Vocabulary
from ..framing import framing_of
from . import bart, roberta
from .jobs import Export, Import
from .table import LayerShapes, Table, modules, same
from .tokenizer import add_tokenizer
from .tokenizer_json import rows_of

_NAME, _USUAL_NAME = "classification_head_name", "sentence_classification_head"
_HEAD = re.compile(r"classification_heads\.(.+)\.out_proj\.bias")


def _heads(names: Iterable[str]) -> list[str]:
    return [match[1] for match in map(_HEAD.fullmatch, names) if match]


class _WithHead(Table):
    """Stands before the table of the model without one."""

    may_untie = False
    optional_keys = {"pooler_dropout": "classifier_dropout"}

    def pairs(self, settings: Settings) -> dict[str, str]:
        head = modules(
            same(("dense", "out_proj")), f"classification_heads.{settings[_NAME]}.", self.mark.split(".")[0] + "."
        )
        return {**super().pairs(settings), **head}

    def shapes(self, config: Settings) -> LayerShapes:
        shapes = super().shapes(config)
        return {"classif*.out_proj": (len(config.get("id2label", ())) or None, shapes["*"][1]), **shapes}

    def before_import(self, job: Import) -> None:
        super().before_import(job)
        job.settings[_NAME] = next(iter(_heads(job.record["names"] if job.record else ())), _USUAL_NAME)

    def vocabularies_of(self, job: Import) -> dict[str, Vocabulary]:
        named, count = job.config.get("id2label", {}), self._classes(job)
        labels = tuple(str(named.get(str(row), f"LABEL_{row}")) for row in range(count))
        found = super().vocabularies_of(job)
        return {**found, LABELS: Vocabulary(count, labels)} if found and not self._regresses(job) else found

    def _classes(self, job: Import) -> int:
        return job.checkpoint.weights[f"classification_heads.{job.settings[_NAME]}.out_proj.bias"].numel

    def _regresses(self, job: Import) -> bool:
        return self._classes(job) == 1 or job.config.get("problem_type") == "regression"

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        if job.config.get("problem_type") == "multi_label_classification":
            job.checkpoint.warnings.append("It gives each text several labels, and fairseq's criterion trains for one.")
        return {
            **dict.fromkeys(("task", "criterion"), "sentence_prediction"),
            "num_classes": self._classes(job),
            "regression_target": self._regresses(job),
            "pooler_activation_fn": "tanh",
            "init_token": 0,
            "separator_token": 2,
            "add_prev_output_tokens": "decoder" in self.stacks,
            "max_positions": job.settings.get("max_positions") or job.settings["max_source_positions"],
        }

    def serves(self, job: Export) -> bool:
        return bool(_heads(job.checkpoint.weights)) and super().serves(job)

    def completed(self, job: Export) -> dict[str, Any]:
        heads = _heads(job.checkpoint.weights)
        return {**super().completed(job), _NAME: job.settings[_NAME] if job.settings.get(_NAME) in heads else heads[0]}

    def obstacles(self, job: Export) -> list[str]:
        problems = super().obstacles(job)
        dense = job.checkpoint.weights.get(name := f"classification_heads.{job.settings[_NAME]}.dense.weight")
        if dense and len(set(dense.shape)) > 1:
            problems.append(f"{name} is not square, and the head of {self.name} has no inner_dim.")
        if (activation := job.settings.get("pooler_activation_fn", "tanh")) != "tanh":
            problems.append(f"{self.name} can't express --pooler-activation-fn {activation}.")
        if job.settings.get("spectral_norm_classification_head"):
            problems.append(f"{self.name} can't express --spectral-norm-classification-head.")
        return problems

    def config_of(self, job: Export) -> dict[str, Any]:
        (count,) = job.shape(f"classification_heads.{job.settings[_NAME]}.out_proj.bias")
        labels, before = job.tokens(LABELS), job.foreign.get("config", {})
        if len(labels) != count:
            kept = before.get("id2label", {})
            labels = [kept.get(str(row), f"LABEL_{row}") for row in range(count)]
            if not (kept or job.settings.get("regression_target")):
                job.report.warnings.append("Its labels are numbered. For their names, put label/dict.txt beside it.")
        named = {"id2label": {str(row): label for row, label in enumerate(labels)}, "label2id": rows_of(labels)}
        regression = {"problem_type": "regression"} if job.settings.get("regression_target") else {}
        return {**super().config_of(job), **named, **regression}

    def add_files(self, job: Export) -> None:
        framing = framing_of(job.settings)
        add_tokenizer(job, ["source"], framing if framing and framing.pair else framing_of({"task": "masked_lm"}))


class Bart(_WithHead, bart.Bart):
    model, mark = "BartForSequenceClassification", "classification_head.out_proj.weight"
    embedding = bart.Bart.embedding[:3]
    optional_keys = {**Table.optional_keys, **_WithHead.optional_keys}


class MBart(Bart, bart.MBart):
    model = "MBartForSequenceClassification"


class Roberta(_WithHead, roberta.Roberta):
    model, mark = "RobertaForSequenceClassification", "classifier.out_proj.weight"
    embedding = roberta.Roberta.embedding[:1]
    optional_keys = {**roberta.Roberta.optional_keys, **_WithHead.optional_keys}
    spare = ("encoder.lm_head.{bias,dense.*,layer_norm.*}",)

    def pairs(self, settings: Settings) -> dict[str, str]:
        return {ours: theirs for ours, theirs in super().pairs(settings).items() if not theirs.startswith("lm_head.")}

    def spare_shapes(self, job: Import) -> Shapes:
        rows, width = job.weights[self.matrices["source"]].shape
        vectors = dict.fromkeys(("dense.bias", "layer_norm.weight", "layer_norm.bias"), (width,))
        shapes = {"bias": (rows,), "dense.weight": (width, width), **vectors}
        return {f"encoder.lm_head.{name}": shape for name, shape in shapes.items()}


class XlmRoberta(Roberta, roberta.XlmRoberta):
    model = "XLMRobertaForSequenceClassification"


class XlmRobertaXl(Roberta, roberta.XlmRobertaXl):
    model = "XLMRobertaXLForSequenceClassification"


class PreLayerNorm(Roberta, roberta.PreLayerNorm):
    model, embedding = "RobertaPreLayerNormForSequenceClassification", roberta.PreLayerNorm.embedding[:1]
