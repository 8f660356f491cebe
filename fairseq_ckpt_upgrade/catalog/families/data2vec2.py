"""data2vec 2.0, whose one class serves speech, text and images."""

from ..family import Family, Kinds

DATA2VEC2 = Family(
    "data2vec-2",
    marks=(),
    architectures=("data2vec_multi",),
    settings=Kinds(
        structural="depth embed_dim mlp_ratio norm_affine shared_decoder supported_modality",
        computing="num_heads norm_eps modalities",
    ),
    home="fairseq's main branch, with its examples/data2vec as --user-dir",
)
