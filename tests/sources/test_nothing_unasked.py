"""Nothing is read, replaced, exposed or tied unasked."""

import errno
import fcntl
import os
import re
import shutil
import stat
import tarfile

import pytest
import torch
from support import legacy, made_up, training
from support.commands import refusal, tool
from support.processes import on_ranks

from fairseq_ckpt_upgrade import open_checkpoint

NAME, FC1 = "transformer_090_sgd", "decoder.layers.0.fc1.weight"
WEIGHT = training.read(legacy.model(NAME))["model"][FC1]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_CKPT_UPGRADE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def newer(path):
    return made_up.edited(path, NAME, lambda content: content["model"][FC1].add_(1))


@pytest.mark.parametrize("form", ["safetensors", "dcp", "transformers"])
def test_a_folder_with_two_forms_is_refused_and_each_offered_name_opens(form, tmp_path):
    folder = tmp_path / "both"
    tool("export", legacy.model("bart_090"), "-o", folder, "--to", form)
    newer(folder / "model.pt")
    for source in (folder, shutil.make_archive(tmp_path / "both", "tar", folder)):
        offered = re.search(r"it holds 2 checkpoints: (.*)\. Name one", refusal("diff", source, source))[1].split(", ")
        found = {name: open_checkpoint(os.path.join(source, name))[FC1] for name in offered}
        assert torch.equal(found.pop("model.pt"), WEIGHT + 1)
        assert torch.equal(*found.values(), training.read(legacy.model("bart_090"))["model"][FC1])


def packed(checkpoint, path):
    with tarfile.open(path, "w") as archive:
        archive.add(checkpoint, "model.pt")
    return path


def test_nobody_else_can_reach_what_was_extracted(tmp_path, cache):
    packed(legacy.model(NAME), tmp_path / "x.tar").chmod(0o600)
    mask = os.umask(0)
    try:
        open_checkpoint(tmp_path / "x.tar")
    finally:
        os.umask(mask)
    (home,) = cache.iterdir()
    assert list(home.rglob("model.pt"))
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_a_chmod_keeps_the_extracted_copy(tmp_path, cache):
    opened = open_checkpoint(archive := packed(legacy.model(NAME), tmp_path / "x.tar"))
    (inside,) = cache.rglob("model.pt")
    kept = tmp_path / "kept"  # so that no new file can get its inode
    os.link(inside, kept)
    for mode in (0o600, 0o644):
        archive.chmod(mode)
        open_checkpoint(archive)
        assert inside.samefile(kept)
    assert torch.equal(opened[FC1], WEIGHT)


def test_a_changed_archive_with_its_time_restored_is_extracted_again(tmp_path):
    def write(value):
        (tmp_path / "padding").write_bytes(bytes(200_000))  # the change is far from both ends
        made_up.edited(tmp_path / "model.pt", NAME, lambda content: content["model"][FC1].fill_(value))
        with tarfile.open(tmp_path / "x.tar", "w") as archive:
            for name, file in (("a", "padding"), ("model.pt", "model.pt"), ("z", "padding")):
                os.utime(tmp_path / file, (0, 0))
                archive.add(tmp_path / file, name)
        os.utime(tmp_path / "x.tar", (0, 0))
        return (tmp_path / "x.tar").stat().st_size, open_checkpoint(tmp_path / "x.tar")[FC1].unique().item()

    (size, first), second = write(1), write(2)
    assert (first, second) == (1, (size, 2))


def _without_locks(archive, cache, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    fcntl.flock, os.environ["FAIRSEQ_CKPT_UPGRADE_CACHE"] = flock, str(cache)
    torch.distributed.barrier()
    return open_checkpoint(archive)[FC1]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_two_processes_open_an_archive_on_a_file_system_without_locks(code, tmp_path, cache):
    found = on_ranks(2, _without_locks, packed(legacy.model(NAME), tmp_path / "x.tar"), cache, code, patches=None)
    assert [torch.equal(each, WEIGHT) for each in found] == [True, True]
    assert len(list(cache.rglob("model.pt"))) == 1


def test_an_imported_classifier_has_no_ties_between_tensors_that_are_merely_equal(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(vocab_size=20, type_vocab_size=1, layer_norm_eps=1e-5, **sizes)
    transformers.RobertaForSequenceClassification(config).save_pretrained(tmp_path / "classifier")
    tool("upgrade", tmp_path / "classifier", "-o", tmp_path / "x.pt")
    names = {}
    for name, tensor in training.read(tmp_path / "x.pt")["model"].items():
        names.setdefault(tensor.data_ptr(), set()).add(name)
    tied = {"encoder.sentence_encoder.embed_tokens.weight", "encoder.lm_head.weight"}
    assert [each for each in names.values() if len(each) > 1] == [tied]
    assert {name for pair in open_checkpoint(tmp_path / "classifier").ties.items() for name in pair} == tied
