"""Every family. Their flags are printed in this order."""

from . import heads, roberta, transformer

FAMILIES = [
    transformer.TRANSFORMER,
    transformer.LANGUAGE_MODEL,
    roberta.ROBERTA,
    heads.CLASSIFICATION,
]
