"""The classification heads that a task adds to RoBERTa or BART, under any name."""

from ..family import Family

HEADS = "classification_heads.*.{dense,out_proj}.{weight,bias}"
CLASSIFICATION = Family("classification-head", marks=("", HEADS), others=(HEADS,))
