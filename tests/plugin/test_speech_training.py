"""Speech models finetuned by fairseq's own commands, on real sound files, under FSDP as on one rank."""

import importlib
import shlex
import subprocess

import numpy as np
import pytest
import soundfile
import torch
from support import hydra_runs, legacy, made_up, training, zoo
from support.commands import PLUGIN, fairseq, tool
from support.legacy import ZOO
from support.processes import run

CTC, S2T = ZOO / "wav2vec2_ctc_0102", ZOO / "s2t_transformer_0102"
BASE = ZOO / "wav2vec2_0102" / "model.pt"
LETTERS = ["Ä", *made_up.words_of(CTC / "dict.ltr.txt")[::-1]]


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("sounds"), np.random.RandomState(0)
    made_up.write_dictionary(folder / "dict.ltr.txt", LETTERS)
    for number in range(8):
        soundfile.write(folder / f"{number}.wav", random.uniform(-0.5, 0.5, 6400), 16000)
    (folder / "train.tsv").write_text(f"{folder}\n" + "".join(f"{number}.wav\t6400\n" for number in range(8)))
    (folder / "train.ltr").write_text("".join(" ".join(random.choice(LETTERS, 4)) + "\n" for _ in range(8)))
    return folder


def _finetuning(sounds, folder, ranks, *more):
    settings = f"""task=audio_finetuning task.data={sounds} task.labels=ltr model=wav2vec_ctc criterion=ctc
        optimizer=adam lr_scheduler=fixed optimization.lr=[0.001] optimization.max_update=3 dataset.batch_size=2
        optimization.update_freq=[{2 // ranks}] dataset.valid_subset=train dataset.num_workers=0
        dataset.disable_validation=true common.cpu=true
        common.log_format=json common.log_interval=1 common.user_dir=fairseq_ckpt_upgrade checkpoint.save_dir={folder}
        distributed_training.distributed_world_size={ranks} distributed_training.distributed_backend=gloo
        distributed_training.ddp_backend={"fully_sharded" if ranks > 1 else "no_c10d"} hydra.run.dir={folder}"""
    return [*settings.split(), *more]


def _losses(output):
    return [
        float(loss)
        for loss in training.logged(output.replace("][train_inner][INFO] - {", " | train_inner | {"), "loss")
    ]


@pytest.mark.parametrize(
    "start", [f"model.w2v_path={BASE}", f"checkpoint.finetune_from_model={CTC}/model.pt"], ids=["pretrained", "ctc"]
)
def test_ctc_finetunes_under_fsdp_as_on_one_rank(start, sounds, tmp_path):
    one, two = (
        fairseq("hydra_train", *_finetuning(sounds, tmp_path / str(ranks), ranks, start), ranks=ranks)
        for ranks in (1, 2)
    )
    assert len(_losses(one)) == 3
    assert _losses(two) == pytest.approx(_losses(one), rel=1e-3)
    assert (f"load from {BASE}" if "w2v_path" in start else "added as the mean of the old word rows: Ä") in two
    saves = [run(training.decoded, tmp_path / ranks / "checkpoint_last.pt", patches="stock") for ranks in "12"]
    training.assert_same(saves[0]["weights"], saves[1]["weights"], 2e-3)


def test_a_refusal_under_hydra_is_told_plainly(sounds, tmp_path):
    words = ["fairseq-hydra-train", *_finetuning(sounds, tmp_path, 1, "model.w2v_path=/gone/base.pt")]
    done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert done.returncode == 2
    assert "fairseq_ckpt_upgrade: /gone/base.pt: no such file. Give w2v_path" in done.stderr
    assert "Traceback" not in done.stderr


def _inner_weights(data, words):
    job = training.Run(hydra_runs.composed(data, words))
    prefix = "w2v_encoder.w2v_model."
    return {name[len(prefix) :]: tensor for name, tensor in job.weights().items() if name.startswith(prefix)}


def test_a_pretrained_model_fills_its_place_in_any_layout(sounds):
    hubert = ["task=hubert_pretraining", "task.fine_tuning=true", "model=hubert_ctc"]
    ctc = ["task=audio_finetuning", "task.labels=ltr", "model=wav2vec_ctc"]
    sharded = ["distributed_training.ddp_backend=fully_sharded", "distributed_training.distributed_world_size=2"]
    for words, path, prefix in (
        (hubert, ZOO / "hubert_2021" / "model.pt", ""),
        (ctc, BASE, ""),
        (ctc, CTC / "model.pt", "w2v_encoder.w2v_model."),
    ):
        found = run(_inner_weights, sounds, [*words, *sharded, f"model.w2v_path={path}"], ranks=2)
        stored = training.read(path)["model"]
        assert len(found) > 40
        training.assert_same(found, {name: stored[prefix + name] for name in found})


def test_speech_to_text_finetunes_under_fsdp_as_on_one_rank(tmp_path):
    data, random = made_up.copied(S2T, tmp_path / "data"), np.random.RandomState(0)
    pieces = ["new", *made_up.words_of(S2T / "spm_unigram50.txt")[::-1]]
    made_up.write_dictionary(data / "spm_unigram50.txt", pieces)
    lines = ["id\taudio\tn_frames\ttgt_text"]
    for number in range(8):
        np.save(data / f"{number}.npy", random.randn(20, 80).astype("f4"))
        lines.append(f"{number}\t{data}/{number}.npy\t20\t{' '.join(random.choice(pieces, 4))}")
    (data / "train.tsv").write_text("\n".join(lines) + "\n")
    words = [data, *shlex.split(tool("inspect", S2T / "model.pt", "--flags")), *made_up.TINY, *PLUGIN]
    words += [
        "--dropout",
        "0",
        "--lr",
        "0.001",
        "--max-update",
        "3",
        "--batch-size",
        "2",
        "--num-workers",
        "0",
        "--disable-validation",
        "--no-save",
    ]
    words += [
        "--valid-subset",
        "train",
        "--log-format",
        "json",
        "--log-interval",
        1,
        "--finetune-from-model",
        S2T / "model.pt",
    ]
    one = fairseq("train", *words, "--update-freq", 2, "--save-dir", tmp_path)
    two = fairseq("train", *words, *legacy.FSDP, "--save-dir", tmp_path, "--distributed-backend", "gloo", ranks=2)
    assert len(_losses(one)) == 3
    assert _losses(two) == pytest.approx(_losses(one), rel=1e-3)


def _with_data2vec():
    importlib.import_module("fairseq.examples.data2vec.models.data2vec_audio")


def _data2vec(folder, seed):
    _with_data2vec()
    sizes = "encoder_layers=2 encoder_embed_dim=16 encoder_ffn_embed_dim=24 encoder_attention_heads=2 conv_pos=4"
    sizes += " pos_conv_depth=2 conv_pos_groups=2"
    sizes += " average_top_k_layers=2 ema_anneal_end_step=9 conv_feature_layers='[(8,10,5)]'"
    words = ["+model={_name:data2vec_audio," + ",".join(sizes.split()).replace("=", ":") + "}"]
    job = training.Run(hydra_runs.composed(folder, ["task=audio_pretraining", f"common.seed={seed}", *words]))
    job.trainer.get_model().set_num_updates(1)
    for tensor in job.trainer.get_model().ema.fp32_params.values():
        tensor.add_(seed)
    job.save(folder / f"{seed}.pt")


def _teacher(path):
    _with_data2vec()
    return zoo.opened(path)[0].state_dict()["_ema"]


def _resumed_teacher(folder, words):
    _with_data2vec()
    return training.Run(hydra_runs.composed(folder, words)).load().trainer.get_model().state_dict()["_ema"]


def test_data2vecs_teacher_is_loaded_compared_and_averaged(tmp_path):
    for seed in (1, 2):
        run(_data2vec, tmp_path, seed, patches="stock")
    paths = [tmp_path / "1.pt", tmp_path / "2.pt"]
    first, second = (training.read(path)["model"]["_ema"] for path in paths)
    training.assert_same(run(_teacher, paths[0]), first)
    words = [*shlex.split(tool("inspect", paths[0], "--flags")), f"checkpoint.restore_file={paths[0]}"]
    training.assert_same(run(_resumed_teacher, tmp_path, words), first)
    tool("average", *paths, "-o", tmp_path / "mean.pt")
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    training.assert_same(run(_teacher, tmp_path / "mean.pt", patches="stock"), mean, 1e-6)
    broken = made_up.edited(
        tmp_path / "x.pt", paths[0], lambda c: c["model"]["_ema"]["layer_norm.bias"].fill_(torch.nan)
    )
    assert "_ema/layer_norm.bias" in tool("diff", paths[0], broken, status=1)
    assert "_ema/layer_norm.bias" in tool("verify", broken, status=2)
