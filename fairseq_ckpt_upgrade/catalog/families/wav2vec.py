"""wav2vec, wav2vec 2.0, HuBERT and data2vec, and the models that are finetuned from them."""

from ..family import Family, Nested, Rows
from .transformer import DECODER_MARK, TARGET, stack_tensors

_LAYER = "{self_attn,self_attn_layer_norm,fc1,fc2,final_layer_norm,ffn1,ffn2,conv_module}"
_ACOUSTIC = (
    "mask_emb",
    "{feature_extractor,post_extract_proj,layer_norm,final_proj,target_glu,encoder.{pos_conv,layer_norm}}.*",
    "{quantizer,input_quantizer,project_q,project_inp}.*",
    f"encoder.layers.#.{_LAYER}.*",
)
CLUSTERS, CTC_MODULE = "label_embs_concat", "w2v_encoder"
_MASKING = "length prob selection other channel_length channel_prob channel_selection channel_other"
_PASSED = "dropout dropout_input attention_dropout activation_dropout feature_grad_mult no_mask_overlap"
_PASSED += " no_mask_channel_overlap" + "".join(f" mask_{name}" for name in _MASKING.split())


def pretrained_under(prefix: str) -> Nested:
    passed = (*((name, name) for name in _PASSED.split()), ("layerdrop", "encoder_layerdrop"))
    return Nested(prefix, "w2v_path", "w2v_args", passed, shared=("normalize",))


# As the encoder module of a finetuned model has it.
IN_ENCODER = pretrained_under("w2v_model.")

WAV2VEC = Family(
    "wav2vec",
    marks=("wav2vec_predictions.project_to_steps.weight",),
    architectures=("wav2vec",),
    others=("{feature_extractor,feature_aggregator,wav2vec_predictions,vector_quantizer,project_features}.*",),
    hydra=True,
)
WAV2VEC2 = Family(
    "wav2vec2",
    marks=("mask_emb", "feature_extractor.conv_layers.0.0.weight"),
    lacks=(CLUSTERS,),
    architectures=("wav2vec2", "data2vec_audio"),
    others=_ACOUSTIC,
    hydra=True,
)
HUBERT = Family(
    "hubert",
    marks=(CLUSTERS, "mask_emb"),
    architectures=("hubert",),
    rows=(Rows(CLUSTERS, "target"),),
    others=_ACOUSTIC,
    hydra=True,
)
CTC = Family(
    "speech-ctc",
    marks=("", "w2v_encoder.w2v_model.mask_emb", "w2v_encoder.proj.weight"),
    architectures=("wav2vec_ctc", "hubert_ctc"),
    rows=(Rows("w2v_encoder.proj.{weight,bias}", "target"),),
    # The clusters that HuBERT was pretrained on are no letters.
    others=(f"w2v_encoder.w2v_model.{CLUSTERS}",),
    hydra=True,
    nested=(pretrained_under("w2v_encoder.w2v_model."),),
)
SEQUENCE_MARK = "encoder.w2v_model.mask_emb"
SEQUENCE = Family(
    "speech-seq2seq",
    marks=(SEQUENCE_MARK, DECODER_MARK),
    architectures=("wav2vec_seq2seq", "hubert_seq2seq"),
    rows=(Rows(f"{{{TARGET},decoder.embed_out}}", "target"),),
    others=(*stack_tensors("decoder."), "encoder.proj.*", f"encoder.w2v_model.{CLUSTERS}"),
    hydra=True,
    nested=(pretrained_under("encoder.w2v_model."),),
)
