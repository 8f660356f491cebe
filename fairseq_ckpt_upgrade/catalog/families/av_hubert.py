"""AV-HuBERT, which hears sound and reads lips. Its finetuned models have the tensors of HuBERT's."""

from ..family import Family, Kinds, OwnTask
from .wav2vec import HUBERT

_MASKING = "mask_length_audio mask_prob_audio mask_length_image mask_prob_image selection_type masking_type"
_DATA = """max_trim_sample_size pdb skip_verify image_aug is_s2s tokenizer_bpe_name tokenizer_bpe_model noise_wav
noise_prob noise_snr noise_num"""

AV_HUBERT = Family(
    "av-hubert",
    marks=(*HUBERT.marks, "feature_extractor_video.proj.weight"),
    architectures=("av_hubert", "av_hubert_{ctc,seq2seq}"),
    others=("feature_extractor_{audio,video}.*",),
    tasks={"av_hubert_pretraining": OwnTask("hubert_pretraining")},
    settings=Kinds(
        structural="sub_encoder_layers audio_feat_dim modality_fuse",
        computing="resnet_relu_type sim_type",
        framing="stack_order_audio image_crop_size image_mean image_std modalities",
        # The published files store input_modality in the task too, and none of the released code reads it.
        training=f"{_MASKING} {_DATA} modality_dropout audio_dropout input_modality",
        initialising="resnet_weights",
    ),
    home="av_hubert's folder avhubert as --user-dir",
)
