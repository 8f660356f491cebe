"""The classification heads that a task adds to RoBERTa or BART, under any name."""

from ..family import LABELS, Family, Rows

# The model's attribute that has them.
HEADS_MODULE = "classification_heads"
HEADS = "classification_heads.*.{dense,out_proj}.{weight,bias,weight_orig,weight_u,weight_v}"
CLASSIFICATION = Family(
    "classification-head",
    marks=("", HEADS),
    rows=(Rows("classification_heads.*.out_proj.{weight,bias,weight_orig,weight_u}", LABELS),),
    others=(HEADS,),
)
