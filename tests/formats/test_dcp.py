"""To plain torch code on a mesh and back, through DCP and through `load_into`."""

import os
import shutil

import pytest
import torch
from support import legacy, meshes, training
from support.commands import refusal, tool
from support.legacy import CC25, SHARDED, command, logit_gap, model
from support.processes import Refused, run
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

NAME = "mbart_like"


def _from_dcp(folder, shape, save=None, steps=True, key="optimizer"):
    built = meshes.distributed(meshes.Mbart(), shape)
    meshes.load(*built, folder, key)
    if steps:
        meshes.step(*built)
    if save:
        meshes.save(*built, save)
    return meshes.results(built[0])


def _from_file(path, shape, save=None, allow_new="*.adapter.*"):
    from fairseq_ckpt_upgrade import load_into

    with torch.device("meta"):
        built = meshes.Mbart(adapted=True)
    built, optimizer = meshes.distributed(built, shape)
    report = load_into(built, path, optimizer=optimizer, allow_new=allow_new)
    assert not any(tensor.is_meta for tensor in (*built.parameters(), *built.buffers()))
    assert built.decoder.output_projection.weight is built.encoder.embed_tokens.weight
    assert built.encoder.layers[0].adapter.gain == 0.5
    before = meshes.results(built)["logits"]
    meshes.step(built, optimizer)
    if save:
        meshes.save(built, optimizer, save)
    return {**meshes.results(built), "before": before, "new": report.new}


def _on_four_ranks(folder):
    return {
        "meshed": _from_dcp(folder / "export", (2, 2), folder / "saved"),
        "other": _from_dcp(folder / "saved", (4, 1), folder / "again", steps=False),
        "adapted": _from_file(model(NAME), (2, 2), folder / "adapted"),
        "adapted again": _from_file(folder / "adapted", (4, 1)),
    }


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    tool("export", model(NAME), "-o", folder / "export", "--to", "dcp")
    return folder, run(_on_four_ranks, folder, ranks=4, patches=None)


@pytest.fixture
def job(launched):
    """The folder with the export and the 2 x 2 job's save after its step, and that job's weights."""
    return launched[0], launched[1]["meshed"]


def test_one_step_on_a_mesh_matches_one_process_and_the_old_release(job):
    folder, meshed = job
    training.assert_same(
        meshed["weights"], run(_from_dcp, folder / "export", None, key="optim", patches=None)["weights"], 1e-5
    )
    assert logit_gap(meshed["logits"], NAME, "next_step") < 1e-3
    assert tool("diff", model(NAME), folder / "export") == "no difference\n"


def test_the_jobs_save_loads_on_another_mesh_and_comes_back(job, launched, tmp_path):
    folder, meshed = job
    training.assert_same(launched[1]["other"]["weights"], meshed["weights"])
    assert tool("diff", folder / "saved", folder / "again").startswith("no difference")
    tool("upgrade", folder / "saved", "-o", tmp_path / "back.pt", "--from-langs", ",".join(CC25), "--", *command(NAME))
    back = run(training.loaded, [*command(NAME), "--restore-file", tmp_path / "back.pt"], NAME, patches="cpu")
    training.assert_same(back["weights"], meshed["weights"])
    assert back["updates"] == 4001
    assert "only in" not in tool("diff", model(NAME), tmp_path / "back.pt", status=1)
    words = [*command(NAME), *SHARDED, "--finetune-from-model", folder / "saved", "--upgrade-from-langs", "cc25"]
    training.assert_same(run(training.loaded, words, ranks=3)["weights"], meshed["weights"])


def test_moments_come_back_from_two_dimensional_chunks(job, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(job[0] / "saved", tmp_path / "by_torch.pt")
    tool("upgrade", job[0] / "saved", "-o", tmp_path / "ours.pt")
    ours = training.read(tmp_path / "ours.pt")["fairseq_ckpt_upgrade_placement"]["optimizer_by_name"]["entries"]
    theirs = training.read(tmp_path / "by_torch.pt")["optimizer"]["state"]
    training.assert_same(*({name: entry["exp_avg"] for name, entry in each.items()} for each in (ours, theirs)))


def test_a_tied_weights_state_loads_under_any_name(job):
    names = ("encoder.embed_tokens.weight", "decoder.output_projection.weight")
    state = {name: {"exp_avg": torch.zeros(80, 32)} for name in names}
    torch.distributed.checkpoint.load({"optimizer": {"state": state}}, checkpoint_id=str(job[0] / "export"))
    old = training.read(model(NAME))["last_optimizer_state"]
    assert all(
        torch.equal(entry["exp_avg"], old["state"][old["param_groups"][0]["params"][0]]["exp_avg"])
        for entry in state.values()
    )


def test_a_model_that_has_another_name_of_the_tie_first_takes_the_flattened_form(job):
    built = meshes.Mbart()
    built._modules = dict(reversed(built._modules.items()))
    optimizer, options = torch.optim.AdamW(built.parameters()), StateDictOptions(flatten_optimizer_state_dict=True)
    state = dict(zip(("model", "optimizer"), get_state_dict(built, optimizer, options=options)))
    assert "state.decoder.embed_tokens.weight.exp_avg" in state["optimizer"]
    torch.distributed.checkpoint.load(state, checkpoint_id=str(job[0] / "export"))
    set_state_dict(built, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    meshes.step(built, optimizer)
    assert logit_gap(meshes.results(built)["logits"], NAME, "next_step") < 1e-3


def test_load_into_a_meta_model_with_a_new_block(launched):
    meshed, again = launched[1]["adapted"], launched[1]["adapted again"]
    training.assert_same(meshed["weights"], run(_from_file, model(NAME), (1, 1), patches=None)["weights"], 1e-5)
    assert logit_gap(meshed["before"], NAME) < 1e-3
    assert len(meshed["new"]) == 6
    assert meshed["weights"]["encoder.layers.1.adapter.up.weight"].any()
    assert abs(again["before"] - meshed["logits"]).max() < 1e-3
    assert again["new"] == []
    with pytest.raises(Refused, match="pass allow_new"):
        run(_from_file, model(NAME), (2, 1), allow_new=None, ranks=2, patches=None)


def _fairseq_model_from_dcp(words, folder):
    built = training.Run(words).trainer.get_model()
    torch.distributed.checkpoint.load({"model": built.state_dict()}, checkpoint_id=str(folder))
    return training.logits_of(built, legacy.arrays(NAME))


def test_with_the_command_the_installed_fairseqs_model_finds_all_it_asks_for(tmp_path):
    tool("export", model(NAME), "-o", tmp_path / "out", "--to", "dcp", "--", *command(NAME))
    assert logit_gap(run(_fairseq_model_from_dcp, command(NAME), tmp_path / "out"), NAME) < 1e-3


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: os.remove(folder / "__2_0.distcp"), "__2_0.distcp is missing"),
        (lambda folder: os.remove(folder / ".metadata"), "no .metadata"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 9000), "cut short"),
    ],
)
def test_a_folder_with_a_missing_part_is_refused(spoil, cause, job, tmp_path):
    spoil(shutil.copytree(job[0] / "saved", tmp_path / "saved"))
    assert cause in refusal("upgrade", tmp_path / "saved", "-o", tmp_path / "x.pt")
    assert os.listdir(tmp_path) == ["saved"]


def test_tensors_larger_than_a_file_are_chunked(tmp_path, monkeypatch):
    monkeypatch.setattr("fairseq_ckpt_upgrade.formats.dcp.writer._FILE_BYTES", 3000)
    tool("export", model(NAME), "-o", tmp_path / "out", "--to", "dcp")
    assert logit_gap(_from_dcp(tmp_path / "out", None)["logits"], NAME, "next_step") < 1e-3
