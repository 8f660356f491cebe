"""Scripts load our files, change them, and save all their keys. The record counts only where it is still true."""

import re
import shutil

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.legacy import CC25, LAYOUTS, SHARDED, command, model
from support.made_up import EMBEDDINGS, words_of, write_dictionary
from support.processes import Refused, run

from fairseq_ckpt_upgrade import open_checkpoint

EMBED, OUTPUT = "decoder.embed_tokens.weight", "decoder.output_projection.weight"
STORED = legacy.DATA / "stored_v1"
TABLE = training.read(model("mbart_like"))["model"][EMBED]
WORDS = words_of(legacy.MBART / "dict.txt")


def swap(first, second):
    def change(content):
        order = list(range(len(content["model"][EMBED])))
        order[first], order[second] = second, first
        content["model"].update({n: t[order] for n, t in content["model"].items() if n.endswith(EMBEDDINGS)})

    return change


SWAPPED = [*WORDS[:6], WORDS[7], WORDS[6], *WORDS[8:]]


@pytest.fixture(scope="module", params=["converted", "saved", "merged from a run's shards", "format 1"])
def ours(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("ours") / "x.pt"
    words = [*command("mbart_like"), "--finetune-from-model", model("mbart_like")]
    if request.param == "format 1":
        return STORED / "by_name.pt"
    if request.param == "converted":
        tool("upgrade", model("mbart_like"), "-o", path)
    elif request.param == "saved":
        run(training.trained, words, "mbart_like", 0, path)
    else:
        run(training.trained, [*words, *SHARDED], "mbart_like", 0, path.with_name("set.pt"), ranks=3)
        tool("merge", path.with_name("set.pt"), "-o", path)
    return path


def pruned_rows(path, tmp_path, *flags):
    (tmp_path / "corpus").write_text(WORDS[6])
    tool("prune", path, "--corpus", tmp_path / "corpus", "-o", tmp_path / "out", "--force", "--weights-only", *flags)
    return training.read(tmp_path / "out" / "model.pt")["model"][EMBED][4]


def test_reordered_rows_overrule_the_record(ours, tmp_path):
    path = made_up.edited(tmp_path / "model.pt", ours, swap(10, 11))
    dictionary = write_dictionary(tmp_path / "dict.txt", SWAPPED)
    message = refusal("prune", path, "--corpus", dictionary, "-o", tmp_path / "out")
    assert re.search("a script has changed the file.*--from-dict FILE", message)
    assert torch.equal(pruned_rows(path, tmp_path, "--from-dict", dictionary), TABLE[10])


def test_other_edits_leave_the_record_true(ours, tmp_path):
    def change(content):
        content["model"] = {name: tensor.half() for name, tensor in content["model"].items()}
        content["model"]["decoder.layers.0.fc1.bias"] += 1

    path = made_up.edited(tmp_path / "model.pt", ours, change)
    assert torch.equal(pruned_rows(path, tmp_path), TABLE[10].half())


def test_a_stale_dictionary_beside_an_untouched_file_does_not_count(ours, tmp_path):
    write_dictionary(tmp_path / "dict.txt", SWAPPED)
    assert torch.equal(pruned_rows(shutil.copy(ours, tmp_path), tmp_path), TABLE[10])


def test_training_never_moves_rows_by_a_record_that_is_not_true(tmp_path):
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt")
    path = made_up.edited(tmp_path / "alone" / "model.pt", tmp_path / "x.pt", swap(10, 11))
    words = [write_dictionary(tmp_path / "data" / "dict.txt", SWAPPED).parent, *command("mbart_like")[1:]]
    with pytest.raises(Refused, match="--upgrade-from-dict"):
        run(training.loaded, [*words, "--finetune-from-model", path])
    assert open_checkpoint(path).symbols()[10] is None
    write_dictionary(path.with_name("dict.txt"), SWAPPED)
    assert torch.equal(run(training.loaded, [*words, "--finetune-from-model", path])["weights"][EMBED][11], TABLE[10])


def test_reordered_languages_are_taken_from_the_option(tmp_path):
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt")
    path = made_up.edited(tmp_path / "y.pt", tmp_path / "x.pt", swap(54, 55))
    codes = ",".join([CC25[1], CC25[0], *CC25[2:]])
    tool("upgrade", path, "-o", tmp_path / "z.pt", "--from-langs", codes, "--to-langs", CC25[0], "--weights-only")
    assert torch.equal(training.read(tmp_path / "z.pt")["model"][EMBED][54], TABLE[54])


def untie(content):
    content["model"][OUTPUT] = content["model"][OUTPUT] + 1


@pytest.mark.parametrize(
    "change",
    [untie, lambda c: c["model"].update(more=torch.ones(3)), lambda c: c["model"].pop("decoder.layer_norm.bias")],
)
def test_a_layout_ends_with_the_tensors_that_it_describes(change, tmp_path):
    tool("merge", STORED / "run.pt", "-o", tmp_path / "x.pt", "--weights-only")
    path = made_up.edited(tmp_path / "y.pt", tmp_path / "x.pt", change)
    assert "no longer fit its FSDP layout" in refusal("reshard", path, "-o", tmp_path / "z.pt", "--world-size", 3)
    tool("upgrade", path, "-o", tmp_path / "z.pt")
    training.assert_same(*(training.learned(training.read(each)["model"]) for each in (path, tmp_path / "z.pt")))


def test_a_matrix_that_was_untied_inside_unflattened_shards(tmp_path):
    words = [*command("mbart_like"), *LAYOUTS["unflattened"], "--use-sharded-state"]
    tool("upgrade", model("mbart_like"), "-o", tmp_path / "x.pt", "--world-size", 2, "--weights-only", "--", *words)
    for shard in tmp_path.glob("x-shard*.pt"):
        made_up.edited(shard, shard, untie)
    tool("merge", tmp_path / "x.pt", "-o", tmp_path / "y.pt")
    assert torch.equal(training.read(tmp_path / "y.pt")["model"][OUTPUT], TABLE + 1)


def test_sets_of_a_file_and_of_its_edited_copy_do_not_mix(tmp_path):
    tool("merge", STORED / "run.pt", "-o", tmp_path / "a.pt")
    made_up.edited(tmp_path / "b.pt", tmp_path / "a.pt", lambda c: c["model"]["decoder.layer_norm.bias"][-1].add_(1))
    for name in "ab":
        tool("reshard", tmp_path / f"{name}.pt", "-o", tmp_path / name / "x.pt", "--world-size", 2)
    assert "flat_param_0" in torch.load(tmp_path / "a" / "x-shard1.pt", mmap=True, weights_only=False)["model"]
    shutil.copy(tmp_path / "b" / "x-shard1.pt", tmp_path / "a")
    assert "not written together" in refusal("verify", tmp_path / "a" / "x.pt")


def test_moments_by_name_are_not_given_to_other_tensors(tmp_path):
    def rename(content):
        content["model"] = {name.replace("fc1", "up"): tensor for name, tensor in content["model"].items()}

    path = made_up.edited(tmp_path / "x.pt", STORED / "by_name.pt", rename)
    assert "A script has changed the weights" in refusal("upgrade", path, "-o", tmp_path / "y.pt")


def test_a_position_that_a_script_reset_stays_reset(tmp_path):
    def move(path, batches):
        made_up.edited(path, path, lambda c: c["extra_state"]["train_iterator"].update(iterations_in_epoch=batches))

    def resharded(name, count):
        tool("reshard", tmp_path / name, "-o", tmp_path / f"{count}.pt", "--world-size", count, "--force")
        return training.read(tmp_path / f"{count}-shard0.pt")["extra_state"]["train_iterator"]["iterations_in_epoch"]

    tool("merge", STORED / "run.pt", "-o", tmp_path / "whole.pt")
    move(tmp_path / "whole.pt", 8)
    # 8 batches don't divide among 3 ranks, so only the record of that set knows them all.
    assert (resharded("whole.pt", 3), resharded("3.pt", 2)) == (2, 4)
    for moved, expected in ((0, 0), (4, 6)):
        for shard in tmp_path.glob("3-shard*.pt"):
            move(shard, moved)
        assert resharded("3.pt", 2) == expected


def _as_from_a_gpu(content):
    content["model"] = {name: tensor.clone() for name, tensor in content["model"].items()}


def test_shared_stacks_are_found_in_a_save_from_a_gpu(tmp_path):
    """`.cpu()` copies each name's tensor by itself."""
    original = legacy.ZOO / "multilingual_062" / "model.pt"
    path = made_up.edited(tmp_path / "model.pt", original, _as_from_a_gpu)
    assert tool("diff", original, path).startswith("no difference")
    ties = [set(open_checkpoint(each).ties) for each in (original, path)]
    assert ties[0] == ties[1]
    assert "models.fr-en.decoder.layers.0.fc1.bias" in ties[1]
