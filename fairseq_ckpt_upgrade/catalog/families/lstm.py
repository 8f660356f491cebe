"""LSTMs, for translation and as a language model."""

from __future__ import annotations

from ..family import Family, Rows
from ..sizes import Size, spelled, stored
from .adaptive import BANDS, BY_CRITERION
from .transformer import SHARE_ALL, SOURCE, TARGET

_MARK = "decoder.layers.0.weight_ih"
_ROWS = (Rows(SOURCE, "source"), Rows(f"{{{TARGET},decoder.fc_out.{{weight,bias}}}}", "target"), *BANDS)
_OTHERS = ("encoder.lstm.*", "decoder.{layers,attention,additional_fc,encoder_hidden_proj,encoder_cell_proj}.*")
_DECODER: tuple[Size, ...] = (
    *stored("decoder_embed_dim decoder_hidden_size decoder_layers decoder_out_embed_dim adaptive_softmax_cutoff"),
    *stored("share_decoder_input_output_embed"),
    *spelled("decoder_attention"),
    BY_CRITERION,
)

LSTM = Family(
    "lstm",
    marks=(_MARK, SOURCE, "encoder.lstm.weight_ih_l0"),
    architectures=("lstm", "lstm_{wiseman,luong}*"),
    rows=_ROWS,
    others=_OTHERS,
    ties=(SHARE_ALL,),
    sizes=(*stored("encoder_embed_dim encoder_hidden_size encoder_layers encoder_bidirectional"), *_DECODER),
)
LSTM_LM = Family(
    "lstm-lm",
    marks=(_MARK,),
    lacks=("encoder.*",),
    architectures=("lstm_lm",),
    rows=_ROWS,
    others=_OTHERS,
    sizes=(*_DECODER, *stored("residuals")),
)
