"""RoBERTa, and XLM-R, CamemBERT and the others that are built as it is."""

from ..conventions import POSITION_OFFSET
from ..family import Family, Rows, Tie
from ..sizes import Dimension, Stored
from .transformer import stack_sizes, stack_tensors

STACK = "encoder.sentence_encoder."
SHARE_HEAD = Tie("encoder.lm_head.weight", f"{STACK}embed_tokens.weight", "untie_weights_roberta", negated=True)

ROBERTA = Family(
    "roberta",
    marks=("encoder.lm_head.bias", f"{STACK}layers.0.self_attn.out_proj.weight"),
    architectures=("roberta", "roberta_*", "xlm"),
    rows=(Rows(f"{{{STACK}embed_tokens.weight,encoder.lm_head.{{weight,bias}}}}", "source"),),
    others=(*stack_tensors(STACK), "encoder.lm_head.{dense,layer_norm}.*"),
    ties=(SHARE_HEAD,),
    sizes=(
        *stack_sizes("encoder", STACK),
        Dimension("max_positions", f"{STACK}embed_positions.weight", 0, less=POSITION_OFFSET),
        SHARE_HEAD,
        Stored("activation_fn"),
    ),
)
