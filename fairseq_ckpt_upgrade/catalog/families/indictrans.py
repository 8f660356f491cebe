"""IndicTrans and IndicTrans2. Their user directory only gives fairseq's transformer other default sizes."""

from ..family import Family, Stock

INDICTRANS = Family(
    "indictrans",
    marks=(),
    architectures=("transformer_{2x,4x,9x,12e12d_9xeq,18_18,24_24,base18L}",),
    stock=Stock("transformer"),
    home="IndicTrans2's folder model_configs as --user-dir",
)
