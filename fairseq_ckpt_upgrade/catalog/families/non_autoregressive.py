"""What the non-autoregressive models add to a transformer."""

from ..family import Family, Rows
from ..sizes import Dimension, stored

LENGTH = Family(
    "non-autoregressive",
    marks=("decoder.embed_length.weight",),
    others=("decoder.embed_length.weight",),
    sizes=stored("src_embedding_copy pred_length_offset sg_length_pred train_step"),
)
CRF = Family(
    "non-autoregressive-crf",
    marks=("crf_layer.E1.weight",),
    rows=(Rows("crf_layer.E{1,2}.weight", "target"),),
    sizes=(Dimension("crf_lowrank_approx", "crf_layer.E1.weight", 1), *stored("crf_beam_approx")),
)
LEVENSHTEIN = Family(
    "levenshtein",
    marks=("decoder.embed_mask_ins.weight",),
    others=("decoder.{embed_mask_ins,embed_word_del,layers_msk,layers_del}.*",),
    sizes=stored("early_exit no_share_discriminator no_share_maskpredictor share_discriminator_maskpredictor"),
)
INSERTION = Family("insertion", marks=("decoder.pool_out.weight",), others=("decoder.pool_out.*",))
