"""Adaptive input and softmax, and embeddings from characters: additions to any decoder."""

from ..family import Family, Rows
from ..sizes import Implied, stored

SOFTMAX = "decoder.adaptive_softmax.version"
# Models that build the adaptive softmax only under this criterion.
BY_CRITERION = Implied("criterion", "adaptive_loss", SOFTMAX)
# A symbol can't change its band, since the bands differ in width.
BANDS = (
    Rows("decoder.embed_tokens.embeddings.#.0.weight", "target", "band"),
    Rows("decoder.{embed_tokens.embeddings,adaptive_softmax}.*", "target", "bound"),
)
CHARACTERS = Family(
    "character-embeddings",
    marks=("decoder.embed_tokens.char_embeddings.weight",),
    others=("decoder.embed_tokens.{char_embeddings.*,symbol_embeddings,convolutions.*,highway.*,projection.*}",),
    sizes=stored("character_embeddings character_filters character_embedding_dim char_embedder_highway_layers"),
)
