"""What the tensors of bigram.py can't say about themselves."""

from fairseq_ckpt_upgrade import register_family
from fairseq_ckpt_upgrade.families import Dimension, Family, Layers, Rows, Stored, Tie

register_family(
    Family(
        "bigram",
        marks=("decoder.table.weight", "decoder.scores.bias"),
        architectures=("bigram",),
        rows=(Rows("decoder.{table,scores}.*", "target"),),
        others=("decoder.mixers.#.*",),
        ties=(Tie("decoder.scores.weight", "decoder.table.weight", when="tie_scores"),),
        sizes=(
            Dimension("width", "decoder.table.weight", axis=1),
            Layers("depth", "decoder.mixers."),
            Stored("score_temperature"),
        ),
    )
)
