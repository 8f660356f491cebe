"""A model on fairseq's `TransformerConfig` stores `encoder: {layers: …}`, where a command line has flat names."""

import json

import pytest
import torch
from support import hydra_runs, made_up, training
from support.commands import refusal, tool
from support.processes import run

_MODEL = """
from fairseq.models import register_model
from fairseq.models.transformer import TransformerConfig, TransformerModelBase

register_model("nesting", dataclass=TransformerConfig)(type("Nesting", (TransformerModelBase,), {}))
"""
_SIZES = {"layers": 1, "embed_dim": 16, "ffn_embed_dim": 20, "attention_heads": 4}


def _import(folder):
    from argparse import Namespace

    from fairseq import utils

    utils.import_user_module(Namespace(user_dir=str(folder / "nesting")))


def _scores(model):
    tokens = torch.tensor([[5, 9, 7, 2]])
    with torch.no_grad():
        return model.eval()(tokens, torch.tensor([4]), tokens)[0]


def _configured(folder, *more):
    _import(folder)
    sizes = [f"model.{stack}.{key}={size}" for stack in ("encoder", "decoder") for key, size in _SIZES.items()]
    pair = ["task=translation", "task.source_lang=de", "task.target_lang=en", "criterion=cross_entropy"]
    widths = ["model.decoder.input_dim=16", "model.decoder.output_dim=16"]
    return hydra_runs.composed(folder, [*pair, "model=nesting", *sizes, *widths, *more])


def _save(folder, name, *more):
    return _scores(training.Run(_configured(folder, *more)).save(folder / name).trainer.get_model())


def _decoded(folder, path):
    from fairseq import checkpoint_utils

    _import(folder)
    return _scores(checkpoint_utils.load_model_ensemble([str(path)])[0][0])


def _finetuned(folder, *more):
    return (
        training.Run(_configured(folder, f"checkpoint.finetune_from_model={folder / 'four.pt'}", *more)).load().report
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two saves with equal weights and other heads, and the scores that stock computes with each."""
    folder = tmp_path_factory.mktemp("nested")
    made_up.translation(folder)
    (folder / "nesting").mkdir()
    (folder / "nesting" / "__init__.py").write_text(_MODEL)
    four = run(_save, folder, "four.pt", patches="cpu")
    two = run(_save, folder, "two.pt", "model.encoder.attention_heads=2", patches="cpu")
    assert training.read(folder / "two.pt")["cfg"]["model"]["encoder"]["attention_heads"] == 2
    assert not torch.allclose(four, two)
    return folder, four, two


def test_it_decodes_as_it_was_built(saved):
    folder, four, _ = saved
    assert torch.equal(run(_decoded, folder, folder / "four.pt"), four)


def test_diff_average_and_inspect_see_a_nested_setting(saved, tmp_path):
    four, two = (saved[0] / name for name in ("four.pt", "two.pt"))
    assert "encoder_attention_heads 4 and 2" in " ".join(tool("diff", four, two, status=1).split())
    assert "encoder_attention_heads" in refusal("average", four, two, "-o", tmp_path / "x.pt")
    assert json.loads(tool("inspect", two, "--json"))["stacks"]["encoder"] == {"layers": 1, "width": 16, "heads": 2}


@pytest.mark.parametrize("key", ["encoder_attention_heads", "encoder.attention_heads", "model.encoder.attention_heads"])
def test_set_reaches_a_nested_setting(key, saved, tmp_path):
    folder, _, two = saved
    tool("upgrade", folder / "four.pt", "-o", tmp_path / "x.pt", "--set", f"{key}=2")
    assert torch.equal(run(_decoded, folder, tmp_path / "x.pt"), two)


def test_a_run_with_other_heads_is_told(saved):
    assert "computes something else" not in run(_finetuned, saved[0])
    assert "computes something else" in run(_finetuned, saved[0], "model.encoder.attention_heads=2")


@pytest.mark.parametrize("flags", [[], ["--plain"]], ids=["file", "plain"])
def test_read_as_fairseqs_transformer_it_computes_the_same(flags, saved, tmp_path):
    folder, _, two = saved
    tool("upgrade", folder / "two.pt", "-o", tmp_path / "x.pt", "--set", "arch=transformer", *flags)
    assert torch.allclose(run(_decoded, folder, tmp_path / "x.pt"), two, atol=1e-5)
