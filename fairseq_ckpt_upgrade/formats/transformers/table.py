"""What a kind of model says about itself, to go between a family of the catalog and a class of transformers."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any, Dict, Optional, Tuple

from ...catalog.family import Family
from ...catalog.settings.exported import NO_LIBRARY_HAS, ROUTING
from ...catalog.sizes import Settings, Shapes
from ...checkpoint.settings import with_settings
from ...checkpoint.symbols import Vocabulary
from . import symbols
from .jobs import Export, Import

# As BERT and its like name an encoder's settings.
ENCODER_KEYS = {
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_layers": "num_hidden_layers",
    "encoder_attention_heads": "num_attention_heads",
    "activation_fn": "hidden_act",
}
SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_ANY_TASK = {"data": ".", "seed": 1, "criterion": "cross_entropy", "dataset_impl": None}
# By a glob of modules, the shape of the weight. The first glob that matches counts, and None is any length.
LayerShapes = Dict[str, Tuple[Optional[int], ...]]


def same(names: Iterable[str]) -> dict[str, str]:
    return {name: name for name in names}


def modules(names: Mapping[str, str], ours: str = "", theirs: str = "") -> dict[str, str]:
    """Return the weight and the bias of each module in `names`, after the two prefixes."""
    return {f"{ours}{a}.{leaf}": f"{theirs}{b}.{leaf}" for a, b in names.items() for leaf in ("weight", "bias")}


def layers(names: Mapping[str, str], count: int, ours: str = "layers", theirs: str = "layers") -> dict[str, str]:
    return {f"{ours}.{n}.{a}": f"{theirs}.{n}.{b}" for n in range(count) for a, b in names.items()}


def layer_of(stack: str) -> dict[str, str]:
    """The modules of a layer that both sides name alike."""
    attentions = ("self_attn", "encoder_attn") if stack == "decoder" else ("self_attn",)
    parts = [a + part for a in attentions for part in (".k_proj", ".v_proj", ".q_proj", ".out_proj", "_layer_norm")]
    return same([*parts, "fc1", "fc2", "final_layer_norm"])


class Table:
    """In each mapping fairseq's name is the key, and that of transformers the value."""

    # Their `model_type` and class, and our family and `--arch`.
    kind: str
    model: str
    family: Family
    architecture: str
    # A tensor of theirs that tells this class from the others of its kind.
    mark = ""
    # By side, our tensor that has a row for each symbol. The last gives `vocab_size`.
    matrices: Mapping[str, str] = {}
    # Settings that both sides must state, those that either may omit, and other keys that config.json must have.
    keys: Mapping[str, str]
    optional_keys: Mapping[str, str] = same(("dropout", "attention_dropout", "activation_dropout"))
    needs: tuple[str, ...] = ()
    # Each computing and framing setting of the family is among `keys`, or in one of these three: the switches that
    # the class has built in, the settings that the table follows in another way, and those that must be idle.
    always: Mapping[str, bool] = {}
    mapped: frozenset[str] = frozenset()
    never: frozenset[str] = NO_LIBRARY_HAS | ROUTING | {"no_token_positional_embeddings"}
    # Other keys of config.json that an import reads.
    read_keys: tuple[str, ...] = ()
    # Keys of config.json: those that fairseq has built in, those that it lacks, and what an absent one means.
    fixed: Mapping[str, Any] = SPECIAL_IDS
    unsupported: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}
    # The prefix that a base model's folder leaves out, the names that then come first, and whether this is one.
    base, bare, is_base = "model.", "shared|encoder|decoder", False
    # Their names of the tied embedding, the one that they save first, and whether the class can do without the tie.
    embedding: tuple[str, ...] = ()
    may_untie = False
    # Under how many of those names it is written.
    saved_copies = 1
    # The ends of their names that older releases spelled otherwise, by today's spelling.
    older_names: Mapping[str, str] = {}
    # Globs of our tensors that the class has no place for, and that its output doesn't depend on.
    spare: tuple[str, ...] = ()
    # fairseq's stacks that have a `version`, and how its tokenizer spells a language, if it has any.
    stacks: tuple[str, ...] = ("encoder", "decoder")
    spelling = ""

    @property
    def name(self) -> str:
        return f"transformers' {self.kind}"

    @property
    def readers(self) -> tuple[str, ...]:
        """The families whose settings decide the model's output."""
        return (self.family.name,)

    @property
    def honoured(self) -> set[str]:
        return {*self.keys, *self.optional_keys, *self.always, *self.mapped}

    def pairs(self, settings: Settings) -> dict[str, str]:
        """Return every tensor that both sides have."""
        raise NotImplementedError

    def shapes(self, config: Settings) -> LayerShapes:
        """Return the shapes that transformers builds from `config`."""
        raise NotImplementedError

    # ---- into fairseq

    def settings_of(self, config: Settings) -> dict[str, Any]:
        """Return the settings that no key gives as it is."""
        raise NotImplementedError

    def before_import(self, job: Import) -> None:
        """Add the tensors and settings that the pairs need."""

    def on_import(self, job: Import) -> None:
        """Take from `left` what no pair covers."""

    def spare_shapes(self, job: Import) -> Shapes:
        """Return the shapes of the tensors that fairseq's model needs and no folder has."""
        return {}

    def spelling_in(self, job: Import) -> str:
        """Return how fairseq spells the folder's languages. Empty if it has none."""
        return self.spelling

    def vocabularies_of(self, job: Import) -> dict[str, Vocabulary]:
        rows = {side: job.weights[name].shape[0] for side, name in self.matrices.items()}
        found = {side: symbols.read_vocabulary(job, side, count, self.spelling_in(job)) for side, count in rows.items()}
        return {side: vocabulary for side, vocabulary in found.items() if vocabulary}

    def task_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        """Return the rest of a run's settings, for a folder that we did not export."""
        raise NotImplementedError

    def run_of(self, job: Import, vocabulary: Vocabulary | None) -> dict[str, Any]:
        """Return the entry that holds the settings, for a folder that we did not export."""
        return {"args": Namespace(**{**job.settings, **_ANY_TASK, **self.task_of(job, vocabulary)})}

    def restated(self, job: Import, trainer_state: dict[str, Any]) -> dict[str, Any]:
        """Our record's settings, in which config.json has the last word."""
        return with_settings(trainer_state, job.settings)

    # ---- out of fairseq

    def serves(self, job: Export) -> bool:
        """True if the class is meant for this model, which is of the table's family."""
        return True

    def suits(self, job: Export) -> bool:
        """True to prefer this table to others that fit equally."""
        return True

    def completed(self, job: Export) -> dict[str, Any]:
        """Return the settings, with what fairseq assumes where a file is silent."""
        raise NotImplementedError

    def obstacles(self, job: Export) -> list[str]:
        """Describe what the class can't express, besides `always` and `never`."""
        return []

    def faults(self, job: Export, release: tuple[int, ...]) -> str:
        """Return what that release of transformers does wrongly with this model, if release 5 is right."""
        return ""

    def config_of(self, job: Export) -> dict[str, Any]:
        """Return the keys that no setting gives as it is."""
        raise NotImplementedError

    def on_export(self, job: Export) -> None:
        """Add the tensors that no pair covers."""

    def add_files(self, job: Export) -> None:
        """Add all files but the weights and config.json."""
        raise NotImplementedError
