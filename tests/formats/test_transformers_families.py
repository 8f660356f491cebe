"""Every family to transformers and back, against that library, the old releases' outputs and stock fairseq."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import legacy, made_up, split, training, zoo
from support.commands import refusal, tool
from support.in_transformers import loaded, outputs
from support.legacy import ZOO
from support.processes import run

CLASSES = {
    "transformer_0102_adam": "FSMTForConditionalGeneration",
    "transformer_080_fp16_adam": "FSMTForConditionalGeneration",
    "transformer_062_prenorm_adam": "PegasusForConditionalGeneration",
    "transformer_090_untied_adam": "FSMTForConditionalGeneration",
    "transformer_lm_080": "XGLMForCausalLM",
    "wav2vec2_0102": "Wav2Vec2ForPreTraining",
    "wav2vec2_large_2021": "Wav2Vec2ForPreTraining",
    "wav2vec2_ctc_0102": "Wav2Vec2ForCTC",
    "hubert_2021": "HubertModel",
    "hubert_ctc_2021": "HubertForCTC",
    "s2t_transformer_0102": "Speech2TextForConditionalGeneration",
    "roberta_head_090": "RobertaForSequenceClassification",
    "bart_head_090": "BartForSequenceClassification",
    "megatron_2020": "XGLMForCausalLM",
    "megatron_2021": "XGLMForCausalLM",
    "pipeline": "M2M100ForConditionalGeneration",
    "opt/shards": "OPTForCausalLM",
    "nllb_moe": "NllbMoeForConditionalGeneration",
}


def path_of(name):
    return (
        split.path(name) if name in split.SETS else ZOO / name / "model.pt" if name in zoo.NAMES else legacy.model(name)
    )


def options_for(name):
    return ["--pretrained", zoo.PRETRAINED[name]] if name in zoo.PRETRAINED else []


def reference(name):
    """Inputs, outputs, and where those count."""
    if name in zoo.NAMES:
        return zoo.reference(name, "input"), zoo.reference(name, "output"), ...
    if name in split.SETS:
        stored = split.reference(name)
        inputs = stored["inputs"]
        return inputs, stored, inputs.get("prev_output_tokens", inputs["src_tokens"]) != 1
    arrays = {key: torch.tensor(value) for key, value in legacy.arrays(name).items()}
    return arrays, arrays, arrays["compare"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Each folder, with its report."""
    root = tmp_path_factory.mktemp("exported")
    words = {name: ["export", path_of(name), "--to", "transformers", *options_for(name)] for name in CLASSES}
    return {name: (root / name, tool(*words[name], "-o", root / name)) for name in CLASSES}


def without_the_bar(folder, scratch):
    """A copy of a folder of experts that release 5 loads."""
    shutil.copytree(folder, scratch / "unbarred")
    config = json.loads((folder / "config.json").read_text())
    del config["configuration_files"]
    (scratch / "unbarred" / "config.json").write_text(json.dumps(config))
    return scratch / "unbarred"


@pytest.mark.parametrize("name", CLASSES)
def test_it_gives_the_reference_and_comes_back_whole(name, exported, tmp_path):
    folder, _ = exported[name]
    assert tool("diff", path_of(name), folder, "--weights-only") == "no difference\n"
    if name == "nllb_moe":  # test_transformers_tokenizers.py runs it in a release that is right
        with pytest.raises(Exception, match=r"wrong experts: run this folder with transformers 4\.57"):
            loaded(folder)
        folder = without_the_bar(folder, tmp_path)
    model, (inputs, wanted, counted) = loaded(folder), reference(name)
    assert type(model).__name__ == CLASSES[name]
    if name == "transformer_0102_adam":
        assert model.model.decoder.output_projection.weight is model.model.encoder.embed_tokens.weight
        assert [len(names) for names in json.loads(tool("inspect", folder, "--json"))["ties"]] == [3]
    found = {key: value[..., : wanted[key].shape[-1]] for key, value in outputs(model, inputs).items()}
    gap = max((value - wanted[key])[counted].abs().max() for key, value in found.items())
    if name == "nllb_moe":
        assert gap > 0.1, "this release of transformers is right: let the folder load in it"
    else:
        assert gap < 1e-3


def test_what_comes_back_runs_in_stock_fairseq(exported, tmp_path):
    paths = {name: tmp_path / name / "model.pt" for name in CLASSES if "ctc" in name or "s2t" in name}
    for name, path in paths.items():
        tool("upgrade", exported[name][0], "-o", path)
    assert max(run(zoo.gaps, paths, patches="stock").values()) < 1e-4


def test_inspect_says_what_export_does(tmp_path):
    names = "transformer_0102_adam transformer_090_untied_adam hubert_ctc_2021 wav2vec2_0102 roberta_head_090 moe_lm"
    paths = [*map(path_of, names.split()), legacy.lone_copy("bart_090", tmp_path / "alone")]
    for path in paths:
        ways = json.loads(tool("inspect", path, "--json"))["exports"]
        for form in ("transformers", "fairseq"):
            words = ["export", path, "-o", tmp_path / "out", "--to", form, "--dry-run"]
            said = tool(*words, status=0 if ways[form]["works"] else 2)
            assert form == "fairseq" or all(problem in said for problem in ways[form]["problems"]), path
            assert str(ways[form]["class"] or "") in said
    text = " ".join(tool("inspect", ZOO / "lstm_062" / "model.pt").split())
    assert "fairseq: yes transformers: no, transformers has no class for a model of its architecture (lstm" in text


def test_pipelines_run_on_the_folders(exported):
    def piped(task, name):
        return transformers.pipeline(task, str(exported[name][0]))

    for name in ("wav2vec2_ctc_0102", "hubert_ctc_2021"):
        audio, best = zoo.reference(name, "input")["source"][0], zoo.reference(name, "output")["logits"][:, 0].argmax(1)
        letters = ["", "<s>", "</s>", "<unk>", *made_up.words_of(ZOO / name / "dict.ltr.txt")]
        wanted = "".join(letters[row] for row in best.unique_consecutive()).replace("|", " ").strip()
        assert piped("automatic-speech-recognition", name)(audio.numpy())["text"] == wanted
        assert type(transformers.AutoProcessor.from_pretrained(exported[name][0])).__name__ == "Wav2Vec2Processor"
    for name in ("wav2vec2_0102", "wav2vec2_large_2021"):
        found = transformers.AutoFeatureExtractor.from_pretrained(exported[name][0])(3 * audio + 1).input_values[0]
        wanted = torch.nn.functional.layer_norm(3 * audio + 1, audio.shape) if "large" in name else 3 * audio + 1
        assert (torch.as_tensor(found) - wanted).abs().max() < 1e-3
    for name in ("roberta_head_090", "bart_head_090"):
        ids = zoo.reference(name, "input")["src_tokens"][0]
        symbols, labels = (made_up.words_of(ZOO / name / part / "dict.txt") for part in ("input0", "label"))
        classify, text = piped("text-classification", name), " ".join(symbols[row - 4] for row in ids if row > 3)
        assert classify.tokenizer(text).input_ids == [0, *ids[ids > 3].tolist(), 2]
        scores = classify.model(torch.tensor([classify.tokenizer(text).input_ids])).logits[0].softmax(0)
        assert {each["label"]: each["score"] for each in classify(text, top_k=3)} == pytest.approx(
            dict(zip(labels, scores.tolist())), abs=1e-3
        )
    words = made_up.words_of(legacy.DATA / "transformer_lm_080" / "dict.txt")
    complete = piped("text-generation", "transformer_lm_080")
    assert complete.tokenizer(f"{words[5]} {words[0]}").input_ids == [2, 9, 4]
    assert complete(words[5], max_new_tokens=2, do_sample=False)[0]["generated_text"].split()[1] in words
    heard = piped("automatic-speech-recognition", "s2t_transformer_0102")(audio.numpy(), max_new_tokens=3)["text"]
    assert (
        set(heard.split())
        <= set(made_up.words_of(ZOO / "s2t_transformer_0102" / "spm_unigram50.txt"))
        > {*heard.split()}
        > set()
    )
    processor = transformers.AutoProcessor.from_pretrained(exported["s2t_transformer_0102"][0])
    assert not processor.feature_extractor.do_ceptral_normalize  # its YAML file names no transform


STACKS = {
    f"{stack}_{key}": size
    for stack in ("encoder", "decoder")
    for key, size in {"layers": 1, "ffn_dim": 12, "attention_heads": 2}.items()
}
SEQUENCE = {**STACKS, "d_model": 16, "init_std": 0.3}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
TEXT = {"vocab_size": 12, "max_position_embeddings": 30}
LABELS = {"id2label": {0: "very bad", 1: "good"}}
AUDIO = {**ENCODER, "intermediate_size": 12, "conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
AUDIO.update(num_conv_pos_embeddings=6, num_conv_pos_embedding_groups=2, vocab_size=12)
LARGE = {**AUDIO, "feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
MADE_THERE = {
    "FSMTForConditionalGeneration": {**SEQUENCE, "src_vocab_size": 14, "tgt_vocab_size": 12, "use_cache": False},
    "XGLMForCausalLM": {**TEXT, "d_model": 16, "ffn_dim": 12, "num_layers": 1, "attention_heads": 2, "init_std": 0.3},
    "OPTForCausalLM": {**TEXT, **ENCODER, "ffn_dim": 12, "word_embed_proj_dim": 8, "do_layer_norm_before": False},
    "RobertaForSequenceClassification": {**TEXT, **ENCODER, **LABELS, "intermediate_size": 12, "layer_norm_eps": 1e-5},
    "BartForSequenceClassification": {**TEXT, **SEQUENCE, **LABELS},
    "Wav2Vec2ForPreTraining": {**LARGE, "num_codevectors_per_group": 5, "codevector_dim": 6, "proj_codevector_dim": 4},
    "Wav2Vec2Model": AUDIO,
    "Wav2Vec2ForCTC": {**AUDIO, "mask_time_prob": 0.0},
    "HubertModel": LARGE,
    "HubertForCTC": AUDIO,
    "Speech2TextForConditionalGeneration": {**SEQUENCE, "vocab_size": 12, "conv_channels": 8},
}
WORDS = [*"<s> <pad> </s> <unk>".split(), *"abcdefg|"]  # noqa: SIM905


def made_there(name, folder, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**{**MADE_THERE[name], **changes})).eval()
    model.save_pretrained(folder)
    if "conv_dim" in MADE_THERE[name]:
        transformers.Wav2Vec2FeatureExtractor(do_normalize=MADE_THERE[name] is LARGE).save_pretrained(folder)
    elif "Speech" in name:
        transformers.Speech2TextFeatureExtractor(normalize_vars=False).save_pretrained(folder)
    words = [*WORDS[1::-1], *WORDS[2:]] if "CTC" in name else [*WORDS[:-1], "<mask>"] if "Class" in name else WORDS
    files = (
        {"vocab-src.json": [*words, "x</w>", "y"], "vocab-tgt.json": words} if "FSMT" in name else {"vocab.json": words}
    )
    for file, tokens in files.items():
        (folder / file).write_text(json.dumps({token: row for row, token in enumerate(tokens)}))
    return model


def inputs_for(name):
    torch.manual_seed(1)
    if "conv_dim" in MADE_THERE[name]:
        return {"source": torch.randn(2, 400)}
    source = torch.randn(1, 5, 80) if "Speech" in name else torch.tensor([[0, 5, 9, 7, 2]])
    if "Causal" in name or "Roberta" in name:
        return {"src_tokens": source}
    return {
        "src_tokens": source,
        "src_lengths": torch.tensor([5]),
        "prev_output_tokens": torch.tensor([[2, 0, 5, 9, 7]]),
    }


def _in_fairseq(paths, inputs):
    found = {}
    for name, path in paths.items():
        model, task = zoo.opened(path)
        if name == "Wav2Vec2Model":
            found[name] = {"features": model.eval()(**inputs[name], mask=False, features_only=True)["x"].detach()}
        elif "Causal" in name:
            found[name] = {"logits": model.eval()(**inputs[name])[0].detach()}
        else:
            found[name] = zoo.outputs(model, inputs[name])
        found[name]["symbols"] = task.target_dictionary.symbols if name == "own letters" else None
    return found


def test_models_made_by_transformers_run_in_stock_fairseq_and_return(tmp_path):
    models = {name: made_there(name, tmp_path / name) for name in MADE_THERE}
    # As people finetune: the blank comes last, two specials are absent, and training has changed the sines.
    models["own letters"] = made_there("Wav2Vec2ForCTC", tmp_path / "own letters", pad_token_id=11)
    (tmp_path / "own letters" / "vocab.json").write_text(
        json.dumps({t: n for n, t in enumerate([*"abcdefghi_", "[UNK]", "[PAD]"])})
    )
    (tmp_path / "own letters" / "tokenizer_config.json").write_text(
        '{"unk_token": "[UNK]", "word_delimiter_token": "_"}'
    )
    models["trained"] = made_there("FSMTForConditionalGeneration", tmp_path / "trained")
    models["trained"].model.decoder.embed_positions.weight.data[2:] *= 1.1
    models["trained"].save_pretrained(tmp_path / "trained")
    paths = {name: tmp_path / "ours" / name / "model.pt" for name in models}
    reports = {name: tool("upgrade", tmp_path / name, "-o", path) for name, path in paths.items()}
    assert "no place for encoder.lm_head.bias" in reports["RobertaForSequenceClassification"]
    assert made_up.words_of(paths["BartForSequenceClassification"].parent / "label" / "dict.txt") == [
        "very bad",
        "good",
    ]
    assert made_up.words_of(paths["trained"].parent / "dict.en.txt")[-2:] == ["x", "y@@"]
    assert "norm_vars: false" in (paths["Speech2TextForConditionalGeneration"].parent / "config.yaml").read_text()
    inputs = {name: inputs_for(type(model).__name__) for name, model in models.items()}
    found = run(_in_fairseq, paths, inputs, patches="stock")
    letters = found["own letters"]
    assert letters["symbols"] == [*WORDS[:4], *"abcdefghi|"]
    assert letters["logits"][..., 1:3].max() < -1000
    letters["logits"] = letters["logits"][..., [*range(4, 14), 3, 0]]
    for name, model in models.items():
        for key, wanted in outputs(model, inputs[name]).items():
            assert (found[name][key] - wanted).abs().max() < 1e-4, (name, key)
    for name in MADE_THERE:
        tool("export", paths[name], "-o", tmp_path / "again" / name, "--to", "transformers")
        again, first = (load_file(root / name / "model.safetensors") for root in (tmp_path / "again", tmp_path))
        torch.testing.assert_close(again, first, rtol=0, atol=1e-3 if "FSMT" in name else 0)  # for the sines
        assert outputs(loaded(tmp_path / "again" / name), inputs[name]).keys() <= found[name].keys()
    assert loaded(tmp_path / "again" / "BartForSequenceClassification").config.id2label == LABELS["id2label"]


def test_experts_made_by_transformers_return(tmp_path):
    sparse = {"num_experts": 3, "encoder_sparse_step": 1, "decoder_sparse_step": 2, "decoder_layers": 2}
    config = transformers.NllbMoeConfig(**{**SEQUENCE, **TEXT, **sparse})
    transformers.NllbMoeForConditionalGeneration(config).save_pretrained(tmp_path / "first")
    tool("upgrade", tmp_path / "first", "-o", tmp_path / "model.pt")
    assert "decoder.layers.1.moe_layer.experts.2.fc1.bias" in training.read(tmp_path / "model.pt")["model"]
    tool("export", tmp_path / "model.pt", "-o", tmp_path / "again", "--to", "transformers")
    training.assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("first", "again")))
    assert sparse.items() <= loaded(without_the_bar(tmp_path / "again", tmp_path)).config.to_dict().items()


def test_phones_are_decoded_with_spaces(tmp_path):
    folder = made_up.copied(ZOO / "wav2vec2_ctc_0102", tmp_path / "in")
    made_up.write_dictionary(folder / "dict.ltr.txt", made_up.words(28, ["aa", "sh"]))
    tool("export", folder, "-o", tmp_path / "out", "--to", "transformers")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").decode([5, 5, 0, 4, 0, 4]) == "sh aa aa"


@pytest.mark.parametrize("labels", [["▁he", "llo", "▁wor", "ld"], ["he@@", "llo", "wor@@", "ld"]])
def test_labels_that_are_pieces_are_joined(labels, tmp_path):
    folder = made_up.copied(ZOO / "wav2vec2_ctc_0102", tmp_path / "in")
    made_up.write_dictionary(folder / "dict.ltr.txt", made_up.words(28, labels))
    tool("export", folder, "-o", tmp_path / "out", "--to", "transformers")
    tokenizer = transformers.AutoProcessor.from_pretrained(tmp_path / "out").tokenizer
    assert tokenizer.decode([4, 4, 0, 5, 6, 7]) == "hello world"
    assert len(tokenizer) == 32


def test_a_tie_of_the_decoder_alone_survives(tmp_path):
    def tie(content):
        content["args"].share_decoder_input_output_embed = True
        del content["model"]["decoder.embed_out"], content["last_optimizer_state"]

    path = made_up.edited(tmp_path / "model.pt", "transformer_080_fp16_adam", tie)
    assert "is a copy there" in tool("export", path, "-o", tmp_path / "out", "--to", "transformers")
    model = loaded(tmp_path / "out").model
    assert torch.equal(model.decoder.output_projection.weight, model.decoder.embed_tokens.weight)
    assert not torch.equal(model.encoder.embed_tokens.weight[:9], model.decoder.embed_tokens.weight[:9])
    ties = json.loads(tool("inspect", tmp_path / "out", "--json"))["ties"]
    assert ties == [["decoder.embed_tokens.weight", "decoder.output_projection.weight"]]


def test_a_head_keeps_its_name_and_one_of_two_must_go(tmp_path):
    def add(content):
        usual = {name: tensor for name, tensor in content["model"].items() if "sentence_classification_head" in name}
        content["model"].update(
            {name.replace("sentence_classification_head", "mnli"): t + 1 for name, t in usual.items()}
        )
        del content["last_optimizer_state"]

    path = made_up.edited(tmp_path / "model.pt", ZOO / "bart_head_090" / "model.pt", add)
    words = ["export", path, "-o", tmp_path / "out", "--to", "transformers"]
    assert "no place for classification_heads.mnli" in refusal(*words)
    assert "Its labels are numbered" in tool(*words, "--skip", "*sentence_classification_head*")
    tool("upgrade", tmp_path / "out", "-o", tmp_path / "back" / "model.pt")
    name = "classification_heads.mnli.out_proj.weight"
    assert torch.equal(*(training.read(each)["model"][name] for each in (path, tmp_path / "back" / "model.pt")))


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("wav2vec2_0102", {"crop_seq_to_multiple": 2}, "--crop-seq-to-multiple 2"),
        ("wav2vec2_0102", {"conv_feature_layers": "[print(1)]"}, "no plain literal"),
        ("wav2vec2_ctc_0102", {"blank_weight": 2.0}, "--blank-weight 2.0"),
        ("hubert_ctc_2021", None, "--pretrained FILE"),
        ("roberta_head_090", {"pooler_activation_fn": "relu"}, "--pooler-activation-fn relu"),
        ("transformer_lm_adaptive_062", None, "--adaptive-input"),
        ("levenshtein_090", None, "levenshtein_transformer"),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(name, settings, cause, tmp_path):
    path = ZOO / name / "model.pt"
    if settings:
        path = made_up.edited(tmp_path / "model.pt", path, lambda content: vars(content["args"]).update(settings))
    said = refusal("export", path, "-o", tmp_path / "out", "--to", "transformers")
    assert cause in said
    assert "--to safetensors" in said
    assert not (tmp_path / "out").exists()


def test_speech_features_follow_the_yaml_file(tmp_path):
    folder = made_up.copied(ZOO / "s2t_transformer_0102", tmp_path / "in")
    words, text = (
        ["export", folder, "-o", tmp_path / "out", "--to", "transformers"],
        (folder / "config.yaml").read_text(),
    )
    (folder / "config.yaml").write_text(text + "transforms: {'*': [global_cmvn]}")
    assert "can't express global_cmvn" in refusal(*words)
    (folder / "config.yaml").write_text(text + "transforms: {'*': [utterance_cmvn], _train: [specaugment]}")
    tool(*words)
    assert transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out").do_ceptral_normalize


def test_what_fairseq_cannot_express_is_refused(tmp_path):
    def cause(name, spoil=None, **changes):
        shutil.rmtree(tmp_path / "theirs", ignore_errors=True)
        made_there(name, tmp_path / "theirs", **changes)
        if spoil:
            spoil(tmp_path / "theirs")
        return refusal("upgrade", tmp_path / "theirs", "-o", tmp_path / "x.pt")

    def drop_output(folder):
        weights = load_file(folder / "model.safetensors")
        save_file({name: t for name, t in weights.items() if name != "lm_head.weight"}, folder / "model.safetensors")

    assert "add_adapter" in cause("Wav2Vec2ForCTC", add_adapter=True)
    assert "feat_proj_layer_norm" in cause("HubertModel", feat_proj_layer_norm=False)
    assert "no feature projection" in cause("Wav2Vec2Model", conv_dim=(8, 16))
    assert "is normalised" in cause("Wav2Vec2Model", lambda folder: os.remove(folder / "preprocessor_config.json"))
    assert "blank is row 11" in cause("HubertForCTC", lambda folder: os.remove(folder / "vocab.json"), pad_token_id=11)
    assert "lack lm_head.weight" in cause("XGLMForCausalLM", drop_output, tie_word_embeddings=False)
    assert os.listdir(tmp_path) == ["theirs"]
