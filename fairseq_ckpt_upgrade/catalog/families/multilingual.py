"""A transformer for each language pair, with shared stacks or embeddings. Each is found as a transformer too."""

from ..family import Family
from ..sizes import of_stacks, stored
from .transformer import DECODER_MARK

_STACKS = of_stacks("layers embed_dim ffn_embed_dim attention_heads normalize_before learned_pos")
_SHARING = "share_encoders share_decoders share_encoder_embeddings share_decoder_embeddings share_all_embeddings"
_REST = "share_decoder_input_output_embed max_source_positions max_target_positions activation_fn layernorm_embedding"
_REST += " no_scale_embedding no_token_positional_embeddings no_decoder_final_norm"

MULTILINGUAL = Family(
    "multilingual-transformer",
    marks=("", f"models.*-*.{DECODER_MARK}"),
    architectures=("multilingual_transformer", "multilingual_transformer_iwslt_de_en"),
    sizes=stored(f"{_STACKS} {_SHARING} {_REST}"),
)
