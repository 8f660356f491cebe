"""What fairseq's names mean in any model, a user's own too. A family that declares a tensor has the last word."""

from __future__ import annotations

from ..checkpoint.value import Checkpoint
from .family import Family, Rows, pattern

# Learned positions start after the padding index.
POSITIONS, POSITION_OFFSET = pattern("*embed_positions.weight"), 2
LENGTHS = ("max_positions", "max_source_positions", "max_target_positions")
# A stack without a `version` removes this on loading.
FINAL_NORM = "layer_norm.weight"
LOST_NORMS = "its EMA lacks {}: without the plugin, fairseq drops a pre-norm model's final norms from the average."
OFTEN_TIED = pattern("*{embed_tokens,output_projection,lm_head}.weight")
EMBEDDING = pattern("*embed_tokens.weight")
IN_A_LAYER = pattern("*layers.#.*")
# What to do where a model's own upgrade method would add or remove these.
RESTRUCTURED = {
    "{*.,}classification_heads.*": "Leave out --load-checkpoint-heads, and build the head with "
    "--classification-head-name.",
    "decoder.layer_norm.*": "The file has no final norm: pass --no-decoder-final-norm, or leave out "
    "--decoder-normalize-before.",
    "*.layer_norm.*": "The file has no final norms: leave out --encoder-normalize-before and "
    "--decoder-normalize-before.",
    "*": "Build the model as that method would leave it.",
}

_BY_SYMBOL = (
    "{*.,}{embed_tokens.weight,embed_out{,.weight},lm_output_learned_bias,crf_layer.E{1,2}.weight,"
    "{output_projection,lm_head,fc_out,ctc_proj}.{weight,bias},decoder.fc3.{weight_g,weight_v,bias}}"
)
_MODULES = (
    "{self,encoder}_attn,fc{1,2},*layer{_,}norm*,embed_{positions,length,mask_ins,word_del},lm_head.dense,"
    "classification_heads,project_*,segment_embeddings,lm_head_transform_weight,pool_out,convolutions,projections,"
    "layers.#.{linear{1,2},conv,conv_module,ffn{1,2}},attention,lstm,additional_fc,encoder_{hidden,cell}_proj,"
    "feature_extractor,post_extract_proj,pos_conv,quantizer,final_proj,subsample"
)
ANY_MODEL = Family(
    "any",
    marks=(),
    rows=(
        Rows("{encoder.ctc_proj,w2v_encoder.proj}.{weight,bias}", "target"),
        Rows(_BY_SYMBOL, ""),
        Rows("{*.,}embed_tokens.embeddings.#.0.weight", "", "band"),
        Rows("{*.,}{adaptive_softmax,embed_tokens.embeddings}.*", "", "bound"),
        Rows("{*.,}{embed_tokens,output_projection}.{assignments,centroids}", "", "bound"),
    ),
    others=(
        "{*.,}{" + _MODULES + "}.*",
        "{*.,}{mask_emb,label_embs_concat,layers.#.{{weight,bias}_{i,h}h,{in_proj,out_proj,fc1,fc2}_{weight,bias}}}",
    ),
)


def lost_from_ema(checkpoint: Checkpoint) -> list[str]:
    """Return the final norms that the model has and its average lacks. Unpatched fairseq drops them at once."""
    average = checkpoint.ema.get("ema", checkpoint.weights)
    return [name for name in checkpoint.weights if name.endswith(f"coder.{FINAL_NORM}") and name not in average]
