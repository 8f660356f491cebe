"""ContentVec: a HuBERT, and after its layers a head that is conditioned on the speaker and that only trains it."""

from ..family import Family, Kinds, OwnTask, Stock
from ..sizes import Layers
from .wav2vec import HUBERT

_HEAD = ("layer_proj.*", "encoder.cond_layer_norm.*")

CONTENTVEC = Family(
    "contentvec",
    marks=(*HUBERT.marks, "layer_proj.weight"),
    architectures=("contentvec",),
    others=_HEAD,
    tasks={"contentvec_pretraining": OwnTask("hubert_pretraining")},
    settings=Kinds(
        structural="encoder_layers_1",
        training="ctr_layers logit_temp_ctr num_negatives cross_sample_negatives crop spk2info",
    ),
    stock=Stock(
        "hubert",
        spare=(*_HEAD, Layers("encoder_layers", "encoder.layers.")),
        # The fork's norm leaves out the padding of a batch, and is fairseq's for a sound alone.
        values={("extractor_mode", "group_norm_masked"): "default"},
    ),
    home="the fairseq that ContentVec's setup.sh patches",
)
