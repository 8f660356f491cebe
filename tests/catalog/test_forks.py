"""Imitations of the forks' files. The judges are the old revisions' outputs, stock fairseq and transformers."""

import copy
import json
import shlex
from argparse import Namespace

import ctranslate2
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import in_transformers, legacy, made_up, training, zoo
from support.commands import refusal, tool
from support.legacy import ROOT, ZOO
from support.processes import Refused, run

GONE, HUBERT, OLD_FORK = "/nonexistent/trainer", "hubert_2021", ROOT / "tests" / "support" / "old_fork"
TOKENS = torch.tensor([[2, 9, 30, 17, 46, 11]])


def offered(said):
    """Return the fix that ends a refusal."""
    return str(said).strip().rpartition(" pass ")[2].rpartition(" Pass ")[2]


def store(content, group, **values):
    found = content["cfg"][group]
    (vars(found) if isinstance(found, Namespace) else found).update(values)


def exported(path, folder, *options):
    tool("export", path, "-o", folder, "--to", "transformers", *options)
    return in_transformers.loaded(folder)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-4)


def _with_a_head(content, **names):
    weights = content["model"]
    width, layers = len(weights["mask_emb"]), content["cfg"]["model"]["encoder_layers"]
    for name in (f"encoder.layers.{layers}.fc1.weight", "encoder.cond_layer_norm.bias_ln.weight", "layer_proj.weight"):
        weights[name] = torch.randn(8, width)
    store(content, "model", _name=names["arch"], encoder_layers_1=1, ctr_layers=[-1], logit_temp_ctr=0.1)
    store(content, "task", _name=names["task"], label_dir=GONE, crop=True, spk2info=f"{GONE}/speakers")
    store(content, "model", **({} if names["arch"] == "contentvec" else {"speaker_scale": 2}))
    store(content, "criterion", _name=names["arch"])


def _gap_as_typed(path, typed):
    return zoo.gap(zoo.opened(path, **eval(f"dict({typed})").get("arg_overrides", {}))[0], HUBERT)


@pytest.mark.parametrize("arch", ["contentvec", "a_fork_that_we_do_not_know"])
def test_the_first_refusal_of_a_hubert_with_a_head_is_the_whole_way_to_it(arch, tmp_path):
    names = {"arch": arch, "task": f"{arch}_pretraining"}
    path = made_up.edited(tmp_path / "x.pt", ZOO / HUBERT / "model.pt", lambda c: _with_a_head(c, **names))
    with pytest.raises(Refused, match=f"its architecture is {arch}") as raised:
        run(_gap_as_typed, path, "")
    assert run(_gap_as_typed, path, offered(raised.value)) < 1e-4  # with the scores from final_proj
    words = ["export", path, "-o", tmp_path / "hf", "--to", "transformers"]
    fix = ["--set", "arch=hubert"] if arch == "contentvec" else shlex.split(offered(refusal(*words)))
    model = exported(path, tmp_path / "hf", *([] if arch == "contentvec" else fix))
    features = in_transformers.outputs(model, zoo.reference(HUBERT, "input"))["features"]
    assert_close(features, zoo.reference(HUBERT, "output")["features"])
    tool("upgrade", path, "-o", plain := tmp_path / "plain" / "model.pt", *fix)
    assert run(_gap_as_typed, plain, "", patches="stock") < 1e-4


def test_naming_only_the_architecture_gives_one_refusal_with_all_that_is_left(tmp_path):
    path = made_up.edited(tmp_path / "x.pt", ZOO / HUBERT / "model.pt", lambda c: _with_a_head(c, arch="a", task="b"))
    with pytest.raises(Refused, match=r"speaker_scale.*layer_proj") as raised:
        run(_gap_as_typed, path, "arg_overrides={'arch': 'hubert'}")
    assert run(_gap_as_typed, path, offered(raised.value)) < 1e-4


def _import_old_fork():
    from fairseq import utils

    utils.import_user_module(Namespace(user_dir=str(OLD_FORK)))


def _frames():
    return torch.randn(1, 9, 3, generator=torch.manual_seed(0))


def _save_with_old_fork(folder, arch, finetuned):
    """Return the model's output. Its file gets a key that nothing reads, and paths that lead nowhere."""
    from fairseq import tasks
    from omegaconf import OmegaConf

    _import_old_fork()
    made_up.write_dictionary(folder / "dict.km.txt", made_up.words(9))
    made_up.write_dictionary(folder / "dict.ltr.txt", list("abcde"))
    sizes = {"modalities": {"decoder": {"decoder_dim": 5}}} if arch == "data2vec_multi" else {"encoder_layers": 1}
    inner = {"task": {"_name": "av_hubert_pretraining", "data": str(folder), "labels": ["km"], "label_dir": None}}
    cfg = inner = {**inner, "model": {"_name": arch, **sizes}}
    if finetuned:
        cfg = {"task": {**inner["task"], "labels": ["ltr"], "fine_tuning": True}}
        cfg["model"] = {"_name": "av_hubert_ctc", "w2v_path": f"{GONE}/base.pt", "w2v_args": inner}
    live = OmegaConf.create(copy.deepcopy(cfg))
    model = (task := tasks.setup_task(live.task)).build_model(live.model).eval()
    for each in (cfg, inner):
        each["task"].update(data=GONE, label_dir=GONE, input_modality="image")
    inner["model"].update({"resnet_weights": f"{GONE}/resnet.pt"} if arch == "av_hubert" else {})
    content = training.read(ZOO / HUBERT / "model.pt")
    content["cfg"].update(cfg)
    content.update(model=model.state_dict(), task_state=task.state_dict(), last_optimizer_state=None)
    torch.save(content, folder / "model.pt")
    for name in ("dict.km.txt", "dict.ltr.txt"):
        (folder / name).unlink()
    return model(_frames()).detach()


def _output_with_old_fork(path):
    _import_old_fork()
    return zoo.opened(path)[0].eval()(_frames()).detach()


@pytest.mark.parametrize("finetuned", [False, True])
@pytest.mark.parametrize(("arch", "home"), [("av_hubert", "avhubert"), ("data2vec_multi", "examples/data2vec")])
def test_a_user_directory_of_2021_gets_the_repairs(arch, home, finetuned, tmp_path):
    expected, path = run(_save_with_old_fork, tmp_path, arch, finetuned), tmp_path / "model.pt"
    with pytest.raises(Refused, match=f"{home} as --user-dir"):
        run(zoo.opened, path)
    assert torch.equal(run(_output_with_old_fork, path), expected)
    tool("upgrade", path, "-o", upgraded := tmp_path / "out" / "model.pt", "--user-dir", OLD_FORK)
    assert torch.equal(run(_output_with_old_fork, upgraded), expected)


def _logits(path, *inputs):
    model = zoo.opened(path, data=str(path.parent))[0].eval()
    return model(*inputs)[0].detach()  # with gradients on, fairseq takes no fast path


def _logits_as_typed(path, typed):
    return zoo.opened(path, **eval(f"dict({typed})").get("arg_overrides", {}))[0].eval()(TOKENS)[0].detach()


def test_biogpt_with_prompt_rows_goes_to_its_class_and_back(tmp_path):
    words, prompt = made_up.words(40), ["learned1", "learned2", "learned3"]
    data = made_up.write_dictionary(tmp_path / "all" / "dict.txt", words + prompt).parent
    flags = ["--task", "language_modeling", "--arch", "transformer_lm_gpt2_small", "--decoder-learned-pos"]
    flags += [f"--decoder-{k}={n}" for k, n in {"layers": 2, "attention-heads": 2, "ffn-embed-dim": 20}.items()]
    flags += [f"--decoder-{kind}-dim=16" for kind in ("embed", "input", "output")]
    made_up.built([data, *flags, "--share-decoder-input-output-embed", *made_up.TINY], data / "model.pt")
    expected = run(_logits, data / "model.pt", TOKENS, patches="stock")

    def as_biogpt(content):
        store(content, "model", _name="transformer_lm_prompt_biogpt", arch="transformer_lm_prompt_biogpt")
        store(content, "model", task="language_modeling_prompt", data=GONE)
        store(content, "task", _name="language_modeling_prompt", data=GONE, source_lang="x", learned_prompt=3)

    path = made_up.edited(tmp_path / "run" / "model.pt", data / "model.pt", as_biogpt)
    with pytest.raises(Refused, match="transformer_lm_prompt_biogpt") as first:
        run(_logits_as_typed, path, "")
    with pytest.raises(Refused, match="dictionary is not here") as raised:
        run(_logits_as_typed, path, offered(first.value))
    own = made_up.write_dictionary(tmp_path / "dict.x.txt", words)
    assert torch.equal(run(_logits_as_typed, path, offered(raised.value).replace("FILE", str(own))), expected)
    made_up.write_dictionary(path.with_name("dict.x.txt"), words)
    model = exported(path, tmp_path / "hf")
    assert type(model).__name__ == "BioGptForCausalLM"
    assert_close(model(TOKENS).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").convert_tokens_to_ids(prompt) == [44, 45, 46]
    model.save_pretrained(tmp_path / "saved")
    tool("upgrade", tmp_path / "saved", "-o", back := tmp_path / "back" / "model.pt", "--from-dict", data / "dict.txt")
    assert_close(run(_logits, back, TOKENS, patches="stock"), expected)


def test_indictrans2_exports_without_its_user_directory(tmp_path):
    made_up.write_dictionary(tmp_path / "dict.en.txt", made_up.words(50))
    flags = [*legacy.PRE_NORM, "--layernorm-embedding", "--activation-fn", "gelu", "--share-decoder-input-output-embed"]
    made_up.built(made_up.translation(tmp_path, *flags), tmp_path / "model.pt")
    source = TOKENS.roll(-1)
    expected = run(_logits, tmp_path / "model.pt", source, torch.tensor([6]), TOKENS, patches="stock")

    def rename(content):
        store(content, "model", _name="transformer_18_18", arch="transformer_18_18", user_dir="model_configs")

    path = made_up.edited(tmp_path / "indic.pt", tmp_path / "model.pt", rename)
    assert torch.equal(run(_logits, path, source, torch.tensor([6]), TOKENS), expected)
    assert_close(exported(path, tmp_path / "hf")(source, decoder_input_ids=TOKENS).logits, expected)
    tool("export", path, "-o", tmp_path / "ct2", "--to", "ctranslate2")
    pieces = [f"w{row - 4}" for row in source[0, :-1].tolist()]
    (scored,) = ctranslate2.Translator(str(tmp_path / "ct2")).score_batch([pieces], [pieces])
    assert_close(torch.tensor(scored.log_probs), expected.log_softmax(-1)[0].gather(1, source.T)[:, 0])


@pytest.mark.parametrize(
    ("flags", "name"),
    [([], "XLMRobertaXLForMaskedLM"), (["--layernorm-embedding"], "RobertaPreLayerNormForMaskedLM")],
)
def test_a_pre_norm_roberta_goes_to_its_class_and_back(flags, name, tmp_path):
    words = made_up.write_dictionary(tmp_path / "dict.txt", made_up.words(44))
    flags = [*flags, "--task", "masked_lm", "--arch", "roberta_prenorm", *legacy.dimensions(16, 20, 2)[:8]]
    made_up.built([tmp_path, *flags, *made_up.TINY], tmp_path / "model.pt")
    expected = run(_logits, tmp_path / "model.pt", TOKENS, patches="stock")
    model = exported(tmp_path / "model.pt", tmp_path / "hf")
    assert type(model).__name__ == name
    assert_close(model(TOKENS).logits, expected)
    model.save_pretrained(tmp_path / "saved")
    tool("upgrade", tmp_path / "saved", "-o", back := tmp_path / "back" / "model.pt", "--from-dict", words)
    assert_close(run(_logits, back, TOKENS, patches="stock"), expected)


def _with_adapters(path, adapters, source):
    """Stock's model, with what fairseq's main adds after each layer."""
    model, functional = zoo.opened(path)[0], torch.nn.functional
    for number, layer in enumerate(model.w2v_encoder.w2v_model.encoder.layers):
        own = {name.rpartition(".")[2]: each[0] for name, each in adapters.items() if f".layers.{number}." in name}

        def adapt(_, __, found, own=own):
            x = functional.layer_norm(found[0], found[0].shape[-1:], own["ln_W"], own["ln_b"])
            x = functional.linear(functional.linear(x, own["W_a"], own["b_a"]).relu(), own["W_b"], own["b_b"])
            return found[0] + x, found[1]

        layer.register_forward_hook(adapt)
    return zoo.outputs(model, {"source": source})["logits"]


ACOUSTIC = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2, "num_hidden_layers": 2}
ACOUSTIC.update(conv_dim=(8, 8), conv_kernel=(10, 3), conv_stride=(5, 2), num_conv_pos_embeddings=4)
ACOUSTIC.update(num_conv_pos_embedding_groups=2)
SOUND = torch.randn(1, 800, generator=torch.Generator().manual_seed(0))


def shaken(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def test_mms_keeps_its_settings_and_goes_both_ways_with_its_adapters(tmp_path):
    sizes = {**ACOUSTIC, "do_stable_layer_norm": True, "feat_extract_norm": "layer", "adapter_attn_dim": 3}
    sizes["vocab_size"] = 9
    model, other = (shaken(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes))) for _ in range(2))
    model.save_pretrained(first := tmp_path / "first")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(first)
    save_file({name: each.data for name, each in other._get_adapters().items()}, first / "adapter.fra.safetensors")
    letters = made_up.write_dictionary(tmp_path / "dict.ltr.txt", list("|abcd"))
    tool("upgrade", first, "-o", path := tmp_path / "mms" / "model.pt", "--from-dict", letters)
    with pytest.raises(Refused, match=r"adp_num.*main"):
        run(zoo.opened, path)
    content = training.read(path)
    adapters = {name: content["model"].pop(name) for name in list(content["model"]) if ".adapter_layer." in name}
    torch.save(content, bare := path.with_name("bare.pt"))
    removed = [f"--set={key}=None" for key in ("layer_type", "adp_num", "adp_dim", "adp_act_fn", "adp_trf_idx")]
    tool("upgrade", bare, "-o", bare := tmp_path / "bare" / "model.pt", *removed)
    assert_close(run(_with_adapters, bare, adapters, SOUND).transpose(0, 1), model(SOUND).logits)

    again = exported(path, tmp_path / "again")
    assert torch.equal(again(SOUND).logits, model(SOUND).logits)
    before, again = model(SOUND).logits, type(model).from_pretrained(tmp_path / "again", target_lang="fra")
    assert torch.equal(again(SOUND).logits, type(model).from_pretrained(first, target_lang="fra")(SOUND).logits)
    assert not torch.equal(again(SOUND).logits, before)


WAVLM_NAMES = {
    "masked_spec_embed": "mask_emb",
    "conv_layers.0.layer_norm": "conv_layers.0.2",
    "conv_layers.0.conv": "conv_layers.0.0",
    "conv_layers.1.conv": "conv_layers.1.0",
    "feature_projection.layer_norm": "layer_norm",
    "feature_projection.projection": "post_extract_proj",
    "pos_conv_embed.conv": "pos_conv.0",
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
    "attention.": "self_attn.",
    "gru_rel_pos_linear": "grep_linear",
    "gru_rel_pos_const": "grep_a",
    "rel_attn_embed": "relative_attention_bias",
    "feed_forward.intermediate_dense": "fc1",
    "feed_forward.output_dense": "fc2",
    **{f"encoder.layers.{n}.layer_norm": f"encoder.layers.{n}.self_attn_layer_norm" for n in range(2)},
}


def test_wavlm_with_only_cfg_and_model_is_no_wav2vec2(tmp_path):
    model = shaken(transformers.WavLMModel(transformers.WavLMConfig(**ACOUSTIC, num_buckets=8, max_bucket_distance=30)))
    weights = model.state_dict()
    for theirs, ours in WAVLM_NAMES.items():
        weights = {name.replace(theirs, ours): tensor for name, tensor in weights.items()}
    cfg = {"encoder_layers": 2, "encoder_embed_dim": 16, "encoder_ffn_embed_dim": 20, "encoder_attention_heads": 2}
    cfg.update(conv_feature_layers="[(8,10,5),(8,3,2)]", conv_pos=4, conv_pos_groups=2, extractor_mode="default")
    cfg.update(relative_position_embedding=True, gru_rel_pos=True, num_buckets=8, max_distance=30, normalize=False)
    torch.save({"cfg": cfg, "model": weights}, path := tmp_path / "WavLM-Base.pt")
    with pytest.raises(Refused, match="WavLMModel"):
        run(zoo.opened, path)
    again = exported(path, tmp_path / "hf")
    assert type(again) is type(model)
    assert torch.equal(again(SOUND)[0], model(SOUND)[0])


def _width_of_the_keys(name):
    from fairseq.modules import TransformerDecoderLayer

    sizes = {"decoder_embed_dim": 16, "decoder_ffn_embed_dim": 8, "decoder_attention_heads": 2}
    return TransformerDecoderLayer(Namespace(_name=name, **sizes)).encoder_attn.k_proj.in_features


def test_av_huberts_decoder_attends_at_its_own_width_as_it_did_in_2021():
    assert run(_width_of_the_keys, "av_hubert_seq2seq") == 16
    assert run(_width_of_the_keys, "other") == run(_width_of_the_keys, "other", patches="stock") == 512


def test_wavlm_comes_from_transformers_under_its_own_names(tmp_path):
    model = shaken(transformers.WavLMModel(transformers.WavLMConfig(**ACOUSTIC, num_buckets=8, max_bucket_distance=30)))
    model.save_pretrained(first := tmp_path / "first")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(first)
    tool("upgrade", first, "-o", path := tmp_path / "WavLM.pt")
    content, weights = training.read(path), model.state_dict()
    for theirs, ours in WAVLM_NAMES.items():
        weights = {name.replace(theirs, ours): tensor for name, tensor in weights.items()}
    training.assert_same(content["model"], weights)
    assert (content["cfg"]["max_distance"], content["cfg"]["gru_rel_pos"]) == (30, True)
    assert torch.equal(exported(path, tmp_path / "again")(SOUND)[0], model(SOUND)[0])


def test_mms_keeps_each_languages_letters(tmp_path):
    sizes = {**ACOUSTIC, "do_stable_layer_norm": True, "feat_extract_norm": "layer", "adapter_attn_dim": 3}
    letters, first = {"eng": "|abcd", "fra": "é|xyzab"}, tmp_path / "first"
    rows = {
        code: {t: n for n, t in enumerate(["<pad>", "<s>", "</s>", "<unk>", *own])} for code, own in letters.items()
    }
    for code in ("fra", "eng"):
        model = shaken(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, vocab_size=len(rows[code]))))
        model.save_pretrained(first)
        torch.save({name: each.data for name, each in model._get_adapters().items()}, first / f"adapter.{code}.bin")
    (tmp_path / "vocab.json").write_text(json.dumps(rows))
    transformers.Wav2Vec2CTCTokenizer(str(tmp_path / "vocab.json"), target_lang="eng").save_pretrained(first)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(first)
    tool("upgrade", first, "-o", path := tmp_path / "mms" / "model.pt")
    tool("export", path, "-o", again := tmp_path / "again", "--to", "transformers")
    for code, known in rows.items():
        details = {"target_lang": code, "ignore_mismatched_sizes": True}
        ours, theirs = (type(model).from_pretrained(each, **details)(SOUND).logits for each in (again, first))
        assert torch.equal(ours, theirs)
        assert transformers.AutoTokenizer.from_pretrained(again, target_lang=code).vocab[code] == known


def _store_a_tokenizer(path, pieces):
    from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE

    tokenizer = SentencepieceBPE(Namespace(**_BY_PIECES, sentencepiece_model=str(pieces)))
    made_up.edited(path, "transformer_090_sgd", lambda content: content.update(task_state={"tokenizer": tokenizer}))
    return tokenizer.encode("a cab"), tokenizer.sp.encode("a cab")


def _split_with_stored(path):
    from fairseq import checkpoint_utils

    tokenizer = checkpoint_utils.load_checkpoint_to_cpu(str(path))["task_state"]["tokenizer"]
    return tokenizer.encode("a cab"), tokenizer.sp.encode("a cab")


_BY_PIECES = {"sentencepiece_enable_sampling": False, "sentencepiece_alpha": None}


def test_a_tokenizer_in_a_tasks_state_still_splits_text(tmp_path):
    (pieces := tmp_path / "spm.model").write_bytes(made_up.splitter().serialized_model_proto())
    expected = run(_store_a_tokenizer, source := tmp_path / "x.pt", pieces, patches="stock")
    assert run(_split_with_stored, source) == expected
    tool("export", source, "-o", tmp_path / "tensors", "--to", "safetensors")
    for number, each in enumerate((source, tmp_path / "tensors")):
        output = tmp_path / str(number) / "x.pt"
        assert "classes that we don't know" not in tool("upgrade", each, "-o", output)
        assert run(_split_with_stored, output, patches="stock") == expected
    assert "Leave out --plain" in refusal("upgrade", source, "-o", tmp_path / "plain.pt", "--plain")


def test_inspect_judges_an_export_of_a_fork_as_the_model_that_it_is(tmp_path):
    folder = made_up.copied(legacy.model("transformer_090_sgd").parent, tmp_path / "fork")
    path = made_up.edited(
        folder / "model.pt", folder / "model.pt", lambda c: setattr(c["args"], "arch", "transformer_4x")
    )
    said = json.loads(tool("inspect", path, "--json"))["exports"]["transformers"]
    assert said["class"] == type(exported(path, tmp_path / "hf")).__name__
