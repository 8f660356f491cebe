"""MMS: wav2vec 2.0 of fairseq's main, with adapters after each layer. A file may hold more for other languages."""

from ..family import Family

# Each has the adapters of a layer along its first axis.
STACKED = "encoder.layers.#.adapter_layer.{W_a,b_a,W_b,b_b,ln_W,ln_b}"
# The entry beside `model` that has, by language, a `model` with adapters and an output layer, and a `task_state`.
BY_LANGUAGE = "adapter"

ADAPTERS = Family("mms-adapters", marks=("encoder.layers.0.adapter_layer.W_a",), others=(STACKED,))
