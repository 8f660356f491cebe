"""What loads in stock fairseq loads under the plugin, by every function of fairseq that opens a checkpoint."""

import ast
import importlib.util
import json
import os
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, SHARDED, ZOO, command, model
from support.processes import Refused, run

NAME = "mbart_like"
START = [*command(NAME), "--finetune-from-model", model(NAME), "--lr", "1e-2", "--warmup-updates", 1]


def _data2vec(path, save):
    """Student and teacher, as fairseq's loader gives them."""
    from fairseq import checkpoint_utils, tasks
    from fairseq.examples.data2vec.models.data2vec_audio import Data2VecAudioConfig
    from omegaconf import OmegaConf

    if save:
        content = training.read(ZOO / "wav2vec2_large_2021" / "model.pt")
        known = {key: value for key, value in content["cfg"]["model"].items() if hasattr(Data2VecAudioConfig, key)}
        content["cfg"]["model"] = {**known, "_name": "data2vec_audio", "ema_anneal_end_step": 9, "pos_conv_depth": 2}
        cfg = OmegaConf.create({key: content["cfg"][key] for key in ("common", "task", "model", "optimization")})
        built = tasks.setup_task(cfg.task).build_model(cfg.model)
        built.set_num_updates(1)
        for tensor in built.ema.fp32_params.values():
            tensor += 1
        torch.save({**content, "model": built.state_dict(), "last_optimizer_state": None}, path)
    (loaded,), _ = checkpoint_utils.load_model_ensemble([str(path)])
    state = loaded.state_dict()
    teacher = {**state.pop("_ema"), **{f"model {n}": t for n, t in loaded.ema.model.state_dict().items()}}
    return {**state, **{f"teacher {name}": tensor for name, tensor in teacher.items()}}


def test_data2vecs_teacher_is_a_mapping_among_the_weights(tmp_path):
    stock = run(_data2vec, tmp_path / "x.pt", True, patches="stock")
    assert any(name.startswith("teacher") for name in stock)
    training.assert_same(run(_data2vec, tmp_path / "x.pt", False), stock)
    tool("upgrade", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    training.assert_same(run(_data2vec, tmp_path / "y.pt", False, patches="stock"), stock)


class Doubled(torch.nn.Linear):
    """Version 1 stored half of its weight."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state_dict[f"{prefix}weight"] = 2 * state_dict[f"{prefix}weight"]
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


class Noted(torch.nn.Module):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def _modules():
    normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 2))
    return torch.nn.Sequential(Doubled(2, 3), torch.nn.BatchNorm1d(3), normed, Noted())


@pytest.mark.parametrize("old", [True, False])
def test_torchs_own_ways_of_upgrading_a_module(old, tmp_path):
    from fairseq_ckpt_upgrade import load_into

    saved = _modules()
    saved[3].note = {"scale": torch.ones(2), "name": "x"}
    state = saved.state_dict()
    if old:
        state._metadata["0"]["version"] = state._metadata["1"]["version"] = 1
        del state["1.num_batches_tracked"]
        state.update({f"2.weight_{n}": state.pop(f"2.parametrizations.weight.original{i}") for i, n in enumerate("gv")})
    torch.save({"model": state}, tmp_path / "x.pt")
    tool("upgrade", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    expected = _modules()
    expected.load_state_dict(training.read(tmp_path / "x.pt")["model"])
    for name in ("x.pt", "y.pt"):
        load_into(ours := _modules(), tmp_path / name)
        training.assert_same(dict(ours.named_parameters()), dict(expected.named_parameters()))
        assert ours[3].note["name"] == "x"
        assert torch.equal(ours[3].note["scale"], torch.ones(2))


def _loads(path):
    from fairseq import checkpoint_utils

    try:
        return bool(checkpoint_utils.load_model_ensemble([str(path)]))
    except KeyError:  # 0.12.2 refuses the key. Its main and the forks ignore it
        return False


def test_a_stored_task_key_that_this_fairseq_lacks(tmp_path):
    original = ZOO / "wav2vec2_large_2021" / "model.pt"
    path = made_up.edited(tmp_path / "x.pt", original, lambda content: content["cfg"]["task"].update(eval_wer=False))
    assert run(_loads, original)
    assert run(_loads, path) >= run(_loads, path, patches="stock")


def _with_another_trainer(folder):
    from fairseq import checkpoint_utils
    from fairseq.dataclass.configs import CheckpointConfig

    calls = []
    trainer = Namespace(
        checkpoint_suffix="",
        load_checkpoint=lambda path, *_, **__: calls.append(path),
        get_train_iterator=lambda **_: Namespace(epoch=1),
        lr_step=lambda epoch: None,
    )
    checkpoint_utils.load_checkpoint(CheckpointConfig(save_dir=str(folder)), trainer)
    return calls


def test_a_trainer_that_is_not_fairseqs_is_left_to_stock(tmp_path):
    assert run(_with_another_trainer, tmp_path) == [str(tmp_path / "checkpoint_last.pt")]


def _averages(words, save=None):
    from fairseq import checkpoint_utils

    job = training.Run([*words, "--store-ema", "--ema-decay", "0.5", "--ema-fp32"]).load()
    if save:
        job.train(NAME, 2).save(save)
        return training.learned(checkpoint_utils.load_ema_from_checkpoint(str(save))["model"])
    return {name: job.trainer.ema.fp32_params[name] for name in training.learned(job.trainer.ema.model.state_dict())}


def test_the_seed_of_an_ema_is_matched_by_symbol(tmp_path):
    seed = run(_averages, START, tmp_path / "x.pt")
    training.assert_same(seed, training.learned(training.read(tmp_path / "x.pt")["extra_state"]["ema"]))
    seeded = run(_averages, [*START, "--langs", ",".join(CC25[::-1]), "--ema-seed-model", tmp_path / "x.pt"])
    order = [*range(54), *range(78, 53, -1), 79]
    training.assert_same(seeded, {n: t[order] if n.endswith(made_up.EMBEDDINGS) else t for n, t in seed.items()})
    with pytest.raises(Refused, match="it has no EMA weights"):
        run(_averages, [*START, "--ema-seed-model", model(NAME)])


OPENERS = {"load_checkpoint_to_cpu", "load_ema_from_checkpoint", "load_pretrained_component_from_model"}


def test_the_manual_accounts_for_everything_in_fairseq_that_opens_a_checkpoint():
    root, found = Path(importlib.util.find_spec("fairseq").submodule_search_locations[0]), set()
    for path in root.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        if "examples" in path.relative_to(root).parts or "load" not in source:
            continue
        for function in ast.walk(ast.parse(source)):
            calls = (
                [ast.unparse(n.func) for n in ast.walk(function) if isinstance(n, ast.Call)]
                if isinstance(function, ast.FunctionDef)
                else []
            )
            if any(call == "torch.load" or call.rpartition(".")[2] in OPENERS for call in calls):
                found.add(function.name if path.name == "checkpoint_utils.py" else path.stem)
    assert len(found) > 15
    manual = (legacy.ROOT / "docs" / "patches.md").read_text()
    assert sorted(name for name in found if f"{name}`" not in manual) == []


def _resume_remotely(words, store, cache):
    sys.path.append(os.environ.get("APART", os.path.join(sys.prefix, "apart")))
    from fairseq import file_io
    from iopath.common.file_io import PathHandler, g_pathmgr

    file_io.IOPathManager = g_pathmgr  # as fairseq would have, had it found iopath

    class Store(PathHandler):
        """A folder that stands for a remote store. As iopath's own handlers do, it downloads a file once."""

        def _get_supported_prefixes(self):
            return ["store://"]

        def _exists(self, path, **_):
            return (store / os.path.basename(path)).exists()

        _isfile = _exists

        def _get_local_path(self, path, **_):
            local = cache / os.path.basename(path)
            return str(local if local.exists() else shutil.copy(store / local.name, local))

    file_io.PathManager.register_handler(Store())
    return training.loaded([*words, "--save-dir", "store://run"])["updates"]


@pytest.mark.parametrize(("flags", "ranks"), [([], 1), (SHARDED, 2)])
def test_a_remote_save_is_fetched_anew(flags, ranks, tmp_path):
    for updates, folder in ((1, tmp_path / "cache"), (2, tmp_path / "store")):
        folder.mkdir()
        run(training.trained, [*START, *flags], NAME, updates, folder / "checkpoint_last.pt", ranks=ranks)
    assert run(_resume_remotely, [*START, *flags], tmp_path / "store", tmp_path / "cache", ranks=ranks) == 2


def test_bf16_needs_no_tpu(tmp_path):
    assert "rule split-fused-attention" in run(training.loaded, [*START, "--bf16"])["report"]
    assert "wrote" in tool("upgrade", model(NAME), "-o", tmp_path / "x.pt", "--", *START, "--bf16")
    assert "--tpu" in refusal("upgrade", model(NAME), "-o", tmp_path / "y.pt", "--", *START, "--bf16", "--tpu")


def test_an_activation_that_fairseq_cannot_run_is_not_imported(tmp_path):
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(legacy.DATA / "stored_v1" / "transformers", tmp_path / "hf")
    save_file(load_file(folder / "model.safetensors"), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "activation_function": "silu"}))
    assert "activation_function is silu" in refusal("upgrade", folder, "-o", tmp_path / "x.pt")
