"""Archives and folders, as they are downloaded."""

import io
import json
import os
import shlex
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import pytest
import torch
from support import legacy, made_up, split, training
from support.commands import refusal, tool
from support.processes import on_ranks

from fairseq_ckpt_upgrade import open_checkpoint
from fairseq_ckpt_upgrade.sources import archives

NAME = "transformer_090_untied_adam"
FC1 = "decoder.layers.0.fc1.weight"
WEIGHT = training.read(legacy.model(NAME))["model"][FC1]
WRITTEN = 1_500_000_000


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(archives.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    folder = made_up.copied(legacy.DATA / NAME, tmp_path / "wmt model")
    (folder / "._model.pt").write_bytes(b"what macOS adds")
    for path in folder.iterdir():
        os.utime(path, (WRITTEN, WRITTEN))
    return folder


def packed(folder, name="download", form="gztar"):
    return shutil.move(
        shutil.make_archive(folder.parent / "packing", form, folder.parent, folder.name), folder.parent / name
    )


def extracted_files(cache):
    return [path for path in cache.rglob("*") if path.is_file() and path.name != "lock"]


FORMS = {"a.tar.gz": "gztar", "a.tgz": "gztar", "a.tar.bz2": "bztar", "a.zip": "zip", "a": "tar", "a.pt": "zip"}


@pytest.mark.parametrize(("name", "form"), FORMS.items())
def test_an_archive_opens_with_its_dictionaries_and_times(name, form, folder, cache):
    archive = packed(folder, name, form)
    opened = open_checkpoint(archive)
    assert torch.equal(opened[FC1], WEIGHT)
    assert opened.symbols("source")[4:] == made_up.words_of(folder / "dict.src.txt")
    (inside,) = cache.rglob("model.pt")
    first = inside.stat()
    assert first.st_mtime == WRITTEN
    open_checkpoint(archive)
    assert inside.stat().st_ino == first.st_ino


def test_every_command_takes_an_archive_or_a_folder(folder, tmp_path):
    words = [word for side in ("src", "tgt") for word in made_up.words_of(folder / f"dict.{side}.txt")[:5]]
    (tmp_path / "text").write_text(" ".join(words) + " new\n")
    for number, source in enumerate((packed(folder), folder)):
        out = tmp_path / str(number)
        assert json.loads(tool("inspect", source, "--json"))["vocabularies"][0]["words"]
        tool("verify", source)
        for command in ("upgrade", "merge", "average"):
            tool(command, source, "-o", out / f"{command}.pt")
        tool("diff", source, out / "upgrade.pt")
        tool("export", source, "-o", out / "export", "--to", "fairseq")
        for command in ("prune", "extend"):
            tool(command, source, "-o", out / command, "--corpus", tmp_path / "text")
        assert torch.equal(open_checkpoint(out / "prune")[FC1], WEIGHT)
    assert "it is an input" in refusal("upgrade", tmp_path / "download", "-o", tmp_path / "download", "--force")


def test_several_checkpoints_are_listed_with_how_to_pick(folder, tmp_path):
    made_up.edited(folder / "more" / "model2.pt", NAME, lambda content: content["model"][FC1].add_(1))
    torch.save({"features": [torch.ones(2)]}, folder / "features.pt")
    os.symlink("model.pt", folder / "checkpoint_best.pt")
    for source, top in ((packed(folder), "wmt model/"), (folder, "")):
        message = refusal("diff", source, source)
        assert f"2 checkpoints: {top}checkpoint_best.pt, {top}more/model2.pt." in message
        (example,) = shlex.split(message.partition("as in ")[2])
        assert torch.equal(open_checkpoint(example)[FC1], WEIGHT)
        assert torch.equal(open_checkpoint(f"{source}/{top}more/model2.pt")[FC1], WEIGHT + 1)
    assert "it has no model.pt" in refusal("inspect", tmp_path / "download" / "model.pt")
    (folder / "more" / "model2.pt").write_bytes(b"")
    assert "2 checkpoints" in refusal("diff", folder, folder)
    (tmp_path / "empty").mkdir()
    assert "holds no checkpoint" in refusal("inspect", tmp_path / "empty")


def test_other_forms_and_names_inside(folder, tmp_path):
    parts = split.copied("megatron_2021", tmp_path / "megatron").parent
    for path in (archive := packed(parts, "megatron.tgz"), archive / "megatron" / "model.pt"):
        split.assert_equal(dict(open_checkpoint(path)), split.reference("megatron_2021")["weights"])
    tool("export", folder, "-o", tmp_path / "exported", "--to", "safetensors")
    assert torch.equal(open_checkpoint(packed(tmp_path / "exported", "exported.zip", "zip"))[FC1], WEIGHT)
    (folder / "model.pt").rename(folder / "weights")
    assert torch.equal(open_checkpoint(folder)[FC1], WEIGHT)


def test_dictionaries_in_another_folder_of_the_download(folder):
    (folder / "checkpoints").mkdir()
    (folder / "model.pt").rename(folder / "checkpoints" / "model.pt")
    for source in (folder, archive := packed(folder), archive / folder.name / "checkpoints" / "model.pt"):
        assert open_checkpoint(source).symbols()[4:] == made_up.words_of(folder / "dict.tgt.txt")


def test_a_changed_archive_or_cache_is_extracted_again(folder, cache):
    open_checkpoint(packed(folder))
    made_up.edited(folder / "model.pt", NAME, lambda content: content["model"][FC1].add_(1))
    assert torch.equal(open_checkpoint(archive := packed(folder))[FC1], WEIGHT + 1)
    (inside,) = cache.rglob("model.pt")
    inside.write_bytes(b"")
    assert torch.equal(open_checkpoint(archive)[FC1], WEIGHT + 1)


def _member(name, link=None, kind=tarfile.SYMTYPE):
    info = tarfile.TarInfo(name)
    if link is not None:
        info.type, info.linkname = kind, link
    return info


def test_a_path_or_link_that_leaves_is_refused_before_anything_is_extracted(tmp_path, cache):
    outside = tmp_path / "outside"
    for members in (
        [_member("../outside")],
        [_member("a/../../outside")],
        [_member(str(outside))],
        [_member("dict.txt", str(outside))],
        [_member("a/dict.txt", "../../outside")],
        [_member("dict.txt", "../outside", tarfile.LNKTYPE)],
        [_member("here", "."), _member("up", "here/..")],
        [_member("a/b"), _member("link", "a"), _member("link/c")],
    ):
        with tarfile.open(tmp_path / "x.tar", "w") as archive:
            archive.add(legacy.model(NAME), "model.pt")
            for member in members:
                archive.addfile(member, io.BytesIO())
        assert "so nothing was extracted" in refusal("inspect", tmp_path / "x.tar")
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.write(legacy.model(NAME), "model.pt")
        archive.writestr("..\\outside", "")
    assert "leaves the archive's folder" in refusal("inspect", tmp_path / "x.zip")
    assert not outside.exists()
    assert not extracted_files(cache)


def test_an_archive_that_would_not_fit_is_refused(folder, cache, monkeypatch):
    size = (folder / "model.pt").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
    for form in ("gztar", "zip"):
        assert "would not fit on the disk" in refusal("inspect", packed(folder, form=form))
    assert not extracted_files(cache)


@pytest.mark.parametrize("form", ["gztar", "bztar", "tar", "zip"])
def test_a_damaged_archive_leaves_nothing(form, folder, cache):
    archive = packed(folder, form=form)
    data = archive.read_bytes()
    middle = len(data) // 2
    flipped = [data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]] * (form != "tar")  # tar has no checksum
    for damaged in (data[:middle], *flipped):
        archive.write_bytes(damaged)
        assert "download it again" in refusal("inspect", archive)
    assert not extracted_files(cache)


def test_a_cache_that_cannot_be_written_is_named(folder, cache):
    cache.write_text("")
    assert archives.CACHE_VARIABLE in refusal("inspect", packed(folder))


def _loads(archive, words, cache):
    from fairseq import checkpoint_utils

    os.environ[archives.CACHE_VARIABLE] = str(cache)
    logits = [training.decoded(archive, NAME)["logits"]]  # all ranks at once, as in decoding
    assert FC1 in checkpoint_utils.load_checkpoint_to_cpu(str(archive))["model"]
    own = cache.with_name(f"cache of rank {os.environ['RANK']}")  # as on machines that share no disk
    os.environ[archives.CACHE_VARIABLE] = str(own)
    loaded = [training.loaded([*words, flag, archive], NAME) for flag in ("--finetune-from-model", "--restore-file")]
    return logits + [each["logits"] for each in loaded], loaded[1]["updates"], own.exists()


def test_the_plugin_loads_an_archive_on_several_ranks(folder, cache):
    words = [*legacy.command(NAME), *legacy.LAYOUTS["layers"]]
    results = on_ranks(2, _loads, packed(folder), words, cache)
    assert all(legacy.logit_gap(logits, NAME) < 1e-3 for found, _, _ in results for logits in found)
    assert [(updates > 0, extracted) for _, updates, extracted in results] == [(True, True), (True, False)]
    assert len(list(cache.rglob("model.pt"))) == 1
