"""The catalog of settings, against what stock fairseq defines, assumes and computes."""

import pytest
from support import legacy, made_up, split, sweeps
from support.commands import tool
from support.processes import run

from fairseq_ckpt_upgrade.catalog.families.index import FAMILIES
from fairseq_ckpt_upgrade.catalog.family import pattern
from fairseq_ckpt_upgrade.catalog.settings import COMPUTING, KEYS, STRUCTURAL, TRAINING, deciding, setting_of
from fairseq_ckpt_upgrade.checkpoint.settings import as_envelope, read_settings
from fairseq_ckpt_upgrade.engine.model.identify import identify
from fairseq_ckpt_upgrade.options import _KNOWN as OUR_OPTIONS
from fairseq_ckpt_upgrade.options import Options
from fairseq_ckpt_upgrade.sources.opening import read_checkpoint

ENCODER, DECODER = (
    f"--{stack}-layers 2 --{stack}-embed-dim 16 --{stack}-ffn-embed-dim 24 --{stack}-attention-heads 2"
    for stack in ("encoder", "decoder")
)
PAIR = f"-s de -t en {ENCODER} {DECODER} --max-source-positions 16 --max-target-positions 16"
TEXT = f"--task language_modeling {DECODER} --decoder-input-dim 16 --decoder-output-dim 16 --tokens-per-sample 16"
BANDS = "--adaptive-softmax-cutoff 8,16 --adaptive-softmax-factor 2"
ACOUSTIC = f"{ENCODER} --conv-feature-layers [(8,10,5),(8,3,2)] --conv-pos 4 --conv-pos-groups 2 --final-dim 8"
SPEECH = f"--task audio_pretraining {ACOUSTIC} --num-negatives 2"
CLUSTERS = f"--task hubert_pretraining --label-dir {{}} --labels ['km'] --label-rate 50 {ACOUSTIC}"
CONFORMER = "--layer-type conformer --attn-type espnet --depthwise-conv-kernel-size 3"
# By family: its architecture, and the models whose fields are changed. Some fields count only in a later one.
MODELS = {
    "transformer": ("transformer", [PAIR, f"{PAIR} {BANDS} --encoder-learned-pos --decoder-learned-pos"]),
    "transformer-lm": (
        "transformer_lm",
        [
            f"{TEXT} --decoder-learned-pos --character-embedding-dim 2 --character-filters [(1,4)]",
            f"{TEXT} {BANDS} --adaptive-input --adaptive-input-cutoff 8,16 --adaptive-input-factor 2",
        ],
    ),
    "roberta": ("roberta", [f"--task masked_lm {ENCODER} --max-positions 16"]),
    "wav2vec2": ("wav2vec2", [SPEECH, f"{SPEECH} {CONFORMER} --quantize-targets --quantize-input --latent-vars 4"]),
    "hubert": ("hubert", [CLUSTERS, f"{CLUSTERS} {CONFORMER}"]),
}
# For the fields whose type suggests no other value that builds.
VALUES = {
    **dict.fromkeys(("encoder_layers_to_keep", "decoder_layers_to_keep"), ("0",)),
    **dict.fromkeys(("adaptive_softmax_cutoff", "adaptive_input_cutoff"), ("8,20",)),
    **dict.fromkeys(("encoder_embed_path", "decoder_embed_path"), ("{}/embeddings.txt",)),
    **{f"{stack}_xformers_att_config": ('{"name": "scaled_dot_product"}',) for stack in ("encoder", "decoder")},
    "max_target_positions": (32,),
    "character_filters": ("[(2,4)]",),
    "conv_feature_layers": ("[(8,10,4),(8,3,2)]", "[(8, 10, 5)] + [(8, 3, 2)]"),
    "depthwise_conv_kernel_size": (5,),
    "latent_temp": ([1.0, 0.5, 0.9],),
    "attn_type": ("", "espnet"),
    "pos_enc_type": ("rel_pos", "rope"),
}
# The fields that can't be run here, with their families and the reason.
NOT_RUN = {
    "base_layers": (("transformer", "transformer-lm"), "it needs a process group and fairseq's compiled libbase"),
    "encoder_xformers_att_config": (("transformer",), "it needs xFormers"),
    "decoder_xformers_att_config": (("transformer", "transformer-lm"), "it needs xFormers"),
    "quant_noise_scalar": (
        ("transformer", "transformer-lm", "roberta"),
        "it needs CUDA, and fairseq can't quantize learned positions",
    ),
}


def settings_of(path):
    return read_checkpoint(str(path)).settings


@pytest.fixture(scope="module", params=MODELS)
def sweep(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    return request.param, *run(sweeps.swept, folder, *MODELS[request.param], VALUES, patches="stock")


@pytest.mark.slow
def test_each_field_is_run_or_listed(sweep):
    family, _, failed = sweep
    assert {setting_of(field, family).kind for field in failed} <= {STRUCTURAL, COMPUTING}
    assert set(failed) == {field for field, (families, _) in NOT_RUN.items() if family in families}, failed


@pytest.mark.slow
def test_what_changes_the_output_is_structural_or_computing(sweep):
    family, trials, _ = sweep
    changing = {field for field, _, changed, _, _ in trials if changed}
    kinds = {field: setting_of(field, family).kind for field, *_ in trials}
    assert {field: kinds[field] for field in changing if kinds[field] not in (STRUCTURAL, COMPUTING)} == {}
    assert {field for field, kind in kinds.items() if kind == COMPUTING} <= changing


@pytest.mark.slow
def test_deciding_settings_differ_just_where_the_output_does(sweep):
    family, trials, _ = sweep
    firsts = {before: deciding(settings_of(before), family) for before in {trial[3] for trial in trials}}
    wrong = [
        (field, value, before.name)
        for field, value, changed, before, after in trials
        if setting_of(field, family).kind in (COMPUTING, TRAINING)
        and changed != (deciding(settings_of(after), family) != firsts[before])
    ]
    assert wrong == []


@pytest.mark.slow
def test_diff_sees_what_changes_the_output(sweep):
    family, trials, _ = sweep
    for field, _, changed, before, after in trials:
        if changed:
            printed = tool("diff", before, after, status=1)
            assert field in printed or setting_of(field, family).kind == STRUCTURAL, printed


def test_every_field_of_fairseq_and_every_option_of_ours_is_known():
    fields = run(sweeps.every_field, patches="stock")
    assert {"beam", "adam_eps", "lang_pairs", "bpe_codes", "conv_pos", "quant_noise_pq"} <= fields
    assert {*fields, *(f"upgrade_{name}" for name in OUR_OPTIONS)} - set(KEYS) == set()


def test_a_silent_file_gets_the_values_of_its_architecture():
    compared = 0
    for arch, assumed in run(sweeps.architectures, patches="stock").items():
        for family in (family.name for family in FAMILIES if pattern(*family.architectures).fullmatch(arch)):
            named = {"arch": arch, "task": "language_modeling"}
            stored, silent = deciding({**assumed, **named}, family), deciding(named, family)
            assert stored == silent, arch
            compared += 1
    assert compared > 100


def test_every_key_of_the_old_files_is_known():
    for path in {*legacy.DATA.glob("**/model.pt"), *map(split.path, split.SETS)}:
        settings = settings_of(path)
        nested = read_settings(as_envelope(settings.get("w2v_args")))
        assert {*settings, *nested} - set(KEYS) == set(), path


@pytest.mark.parametrize(
    ("name", "family", "change", "differs"),
    [
        ("zoo/wav2vec2_0102", "wav2vec2", {"normalize": True}, True),
        ("zoo/wav2vec2_0102", "wav2vec2", {"encoder_normalize_before": True, "adp_act_fn": "gelu"}, False),
        ("zoo/lightconv_062", "lightconv", {"left_pad_source": "True", "weight_softmax": "True"}, False),
        ("zoo/roberta_head_090", "roberta", {"init_token": None}, True),
        ("transformer_lm_080", "transformer-lm", {"add_bos_token": True}, True),
        ("transformer_lm_080", "transformer-lm", {"alibi": True}, True),
        ("transformer_lm_080", "transformer-lm", {"moe_freq": 0, "moe_gating_use_fp32": True}, False),
        ("transformer_090_sgd", "transformer", {"decoder_layers_to_keep": "0"}, True),
        ("transformer_090_sgd", "transformer", {"left_pad_source": False, "prepend_bos": True}, False),
    ],
)
def test_settings_of_tasks_and_of_other_branches(name, family, change, differs):
    settings = settings_of(legacy.DATA / name / "model.pt")
    first, second = deciding(settings, family), deciding({**settings, **change}, family)
    assert any(first[key] != second[key] for key in first.keys() & second.keys()) == differs


def test_routing_counts_only_in_a_model_with_experts(tmp_path):
    def routed(experts):
        def store(content):
            vars(content["args"]).update(moe_freq=experts, moe_gating_use_fp32=True, moe_second_expert_policy="all")

        folder = made_up.copied(legacy.DATA / "transformer_lm_080", tmp_path / str(experts))
        return identify(
            read_checkpoint(str(made_up.edited(folder / "model.pt", folder / "model.pt", store))), Options()
        )

    assert routed(0).obstacles == []
    assert "moe_gating_use_fp32" in routed(2).obstacles[0]
