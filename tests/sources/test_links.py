"""Checkpoints behind links, against a server on loopback."""

import base64
import concurrent.futures
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import traceback
from pathlib import Path

import pytest
import torch
from support import legacy, training, zoo
from support.commands import PLUGIN, fairseq, hypotheses, in_this_process, refusal, tool
from support.legacy import FSDP, MBART, ZOO, finetuning
from support.processes import run
from support.serving import Answer, Server

from fairseq_ckpt_upgrade import UpgradeError, open_checkpoint
from fairseq_ckpt_upgrade.storage import progress

TOKEN, FC1 = "s3cr3t-t0ken", "decoder.layers.0.fc1.weight"
FILES = {name: (MBART / name).read_bytes() for name in ("model.pt", "dict.txt", "langs.txt")}
MODEL, OTHER = FILES["model.pt"], legacy.model("bart_090").read_bytes()
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def weight(content):
    return torch.load(io.BytesIO(content), weights_only=False)["model"][FC1]


def packed(files):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, body in files.items():
            info = tarfile.TarInfo(f"mbart/{name}")
            info.size = len(body)
            archive.addfile(info, io.BytesIO(body))
    return stream.getvalue()


ARCHIVE = packed(FILES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIRSEQ_CKPT_UPGRADE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FAIRSEQ_CKPT_UPGRADE_LINKS", "{}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return tmp_path / "cache"


@pytest.fixture
def server():
    yield (made := Server())
    made.stop()


def holds_token(folder):
    return [
        path
        for path in folder.rglob("*")
        if TOKEN in str(path) or (path.is_file() and TOKEN.encode() in path.read_bytes())
    ]


@pytest.mark.slow
def test_an_archives_link_finetunes_on_two_ranks_with_one_download_and_then_with_no_server(server, data, tmp_path):
    link = server.offer(f"/{tmp_path.name}/mbart.tar.gz?token={TOKEN}", ARCHIVE)
    words = [*finetuning(data), *PLUGIN, *FSDP, "--max-update", 2, "--disable-validation"]

    def losses(start, folder):
        log = fairseq("train", *words, "--finetune-from-model", start, "--save-dir", tmp_path / folder, ranks=2)
        assert TOKEN not in log
        return training.logged(log, "loss")

    first = losses(link, "first")
    assert len(server.asked) == 1
    server.stop()
    assert len(first) == 2
    assert losses(link, "second") == first == losses(MBART / "model.pt", "local")
    assert (tmp_path / "first" / "checkpoint_last.pt").exists()
    assert holds_token(tmp_path) == []


_LENGTH = (("Content-Length", len(MODEL)),)
BAD = {
    "404": ({"status": 404}, r"no such file \(404 Not Found\)"),
    "401": ({"status": 401}, "needs a login"),
    "403": ({"status": 403}, "needs a login"),
    "503": ({"status": 503}, "503 Service Unavailable"),
    "page": ({"body": b"\n<!DOCTYPE html><title>Sign in</title>"}, "returns a web page"),
    "pointer": ({"body": POINTER}, "Git LFS pointer"),
    "empty": ({}, "it is empty"),
    "json": ({"body": b'{"error": "expired"}'}, "no form that we read"),
    "cut": ({"body": MODEL[:300_000], "headers": _LENGTH}, "broke off"),
    "cut at once": ({"headers": _LENGTH}, "broke off"),
    "cut, no length": ({"body": MODEL[:300_000], "headers": (("Content-Length", None),)}, "broke off"),
    "cut archive, no length": ({"body": ARCHIVE[:-3000], "headers": (("Content-Length", None),)}, "broke off"),
    "huge": ({"body": MODEL, "headers": (("Content-Length", 1 << 60),)}, "would not fit"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_answer_is_named_and_nothing_is_cached(case, server, cache):
    link = server.offer(path := f"/m.pt?token={TOKEN}", **BAD[case][0])
    said = refusal("inspect", link)
    assert re.match(rf"fairseq-ckpt-upgrade: {server.address}/m\.pt\S*: .*{BAD[case][1]}", said)
    with pytest.raises(UpgradeError) as raised:
        open_checkpoint(link)
    assert TOKEN not in said + "".join(traceback.format_exception(raised.type, raised.value, raised.tb))
    assert [file for file in cache.rglob("*") if file.is_file() and file.name != "lock"] == []
    server.offer(path, MODEL)
    assert torch.equal(open_checkpoint(link)[FC1], weight(MODEL))


def test_a_server_that_is_not_there_is_named(server):
    server.stop()
    said = refusal("verify", f"{server.address}/m.pt?token={TOKEN}")
    assert "can't be reached (Connection refused)" in said
    assert TOKEN not in said


def test_a_login_reaches_the_server_and_nothing_else(server, tmp_path):
    def guarded(headers):
        known = headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
        return Answer(ARCHIVE) if known else Answer(status=401)

    link = server.offer("/mbart.tgz", guarded).replace("//", f"//me:{TOKEN}@")
    printed = tool("upgrade", link, "-o", tmp_path / "out" / "model.pt", "--report", tmp_path / "report.json")
    assert TOKEN not in printed + tool("inspect", link) + refusal("diff", link, link, link)
    assert holds_token(tmp_path) == []
    assert (tmp_path / "out" / "dict.txt").read_bytes() == FILES["dict.txt"]


def test_links_that_differ_only_in_their_query_are_different_files(server):
    links = [server.offer(f"/get?id={number}", body) for number, body in enumerate((MODEL, OTHER))]
    moved = server.offer("/latest", status=302, headers=(("Location", links[1]),))
    for link, body in zip([*links, moved], (MODEL, OTHER, OTHER)):
        assert torch.equal(open_checkpoint(link)[FC1], weight(body))


def test_a_link_continues_into_its_archive_and_many_askers_share_one_download(server):
    link = server.offer("/two.tar.gz", packed({"a.pt": MODEL, "b.pt": OTHER}), pause=0.005)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda name: open_checkpoint(f"{link}/mbart/{name}.pt")[FC1], "abab"))
    assert all(map(torch.equal, found, map(weight, [MODEL, OTHER] * 2)))
    offered = shlex.split(refusal("inspect", link, "--flags").partition("as in ")[2])
    assert "mbart_large" in tool("inspect", *offered)
    assert len(tool("inspect", link, "--json").splitlines()) == 2
    assert server.asked == ["/two.tar.gz"]
    assert "mbart_large" in tool("inspect", server.offer("/files/m.tar.gz/content", ARCHIVE))


def test_a_slow_download_prints_lines_into_a_log_and_a_quick_one_nothing(server, monkeypatch):
    assert in_this_process(["verify", server.offer("/quick.pt", MODEL)]).err == ""
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0.02)
    told = in_this_process(["inspect", server.offer("/slow.pt", MODEL, pause=0.03)]).err
    assert re.fullmatch(r"(fairseq-ckpt-upgrade: downloading slow\.pt: +\d+% [^\r\n]*574k[^\r\n]*\n)+", told)


def _stored_and_named_links(stored, link):
    from fairseq import checkpoint_utils, tasks

    def built_by_hand():
        cfg = checkpoint_utils.load_checkpoint_to_cpu(str(stored))["cfg"]
        cfg.task.label_dir = str(ZOO / "hubert_ctc_2021")
        return tasks.setup_task(cfg.task).build_model(cfg.model)

    if link:
        return zoo.gap(zoo.opened(stored, w2v_path=link)[0], "hubert_ctc_2021")
    for load in (lambda: zoo.opened(stored), built_by_hand):
        with pytest.raises(Exception, match=r"w2v_path is not here|stored settings name this link"):
            load()
    return None


def test_a_link_in_stored_settings_is_fetched_only_when_the_user_names_it(server, tmp_path):
    link = server.offer(f"/{tmp_path.name}/hubert.pt", zoo.PRETRAINED["hubert_ctc_2021"].read_bytes())
    content = training.read(ZOO / "hubert_ctc_2021" / "model.pt")
    content["cfg"]["model"]["w2v_path"] = link
    torch.save(content, stored := tmp_path / "ctc.pt")
    (tmp_path / "dict.ltr.txt").write_bytes((ZOO / "hubert_ctc_2021" / "dict.ltr.txt").read_bytes())
    assert "w2v_path is not here" in tool("inspect", stored)
    run(_stored_and_named_links, stored, None)
    assert server.asked == []
    assert run(_stored_and_named_links, stored, link) < 1e-4
    assert "obstacles" not in tool("inspect", stored, "--pretrained", link)


def _in_programs(archive, lone):
    from fairseq.models.bart import BARTModel

    from fairseq_ckpt_upgrade import load_into

    filled = torch.nn.ModuleDict({"fc": torch.nn.Linear(32, 44)})
    load_into(filled, archive, rename={"decoder.layers.0.fc1": "fc"}, allow_unused="*")
    models = [BARTModel.from_pretrained(archive, bpe=None).model, zoo.opened(lone, data=str(MBART))[0]]
    return [filled.fc.weight.detach(), *(model.state_dict()[FC1] for model in models)]


def test_programs_and_decoding_take_links(server, data, tmp_path):
    archive, lone = (
        server.offer(f"/{tmp_path.name}/{n}?t={TOKEN}", b) for n, b in (("a.zip", ARCHIVE), ("m.pt", MODEL))
    )
    assert all(torch.equal(found, weight(MODEL)) for found in run(_in_programs, archive, lone))
    words = [data, *PLUGIN, *legacy.multilingual_task(), "-s", "en_XX", "-t", "es_XX", "--gen-subset", "valid", "--cpu"]
    words += ["--beam", 1, "--max-len-b", 3, "--num-workers", 0, "--path"]
    log = fairseq("generate", *words, f"{archive}:{archive}")
    assert TOKEN not in log
    assert hypotheses(log) == hypotheses(fairseq("generate", *words, MBART / "model.pt"))
    assert len(server.asked) == 2


def _point_at(address, folder, change=setattr):
    from huggingface_hub import constants, hf_api

    change(constants, "ENDPOINT", address)
    change(hf_api.api, "endpoint", address)
    change(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    change(constants, "HF_HUB_CACHE", str(folder / "hub"))
    change(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    _point_at(server.address, tmp_path, monkeypatch.setattr)
    return server


def fetched_from(hub):
    return {path.split("/", 5)[5] for path in hub.asked if "/resolve/" in path}


def test_the_hub_gives_the_checkpoint_and_its_dictionaries_and_a_second_run_needs_no_hub(hub):
    hub.offer_repository("lab/mbart", {**FILES, "README.md": b"#", "train.txt": b"text", "tf_model.h5": b"h5"})
    first = json.loads(tool("inspect", "hf://lab/mbart", "--json"))
    assert first["vocabularies"][0]["languages"] == legacy.CC25
    assert fetched_from(hub) == set(FILES)
    hub.stop()
    assert json.loads(tool("inspect", "hf://lab/mbart", "--json")) == first
    assert "can't be reached" in refusal("inspect", "hf://lab/other")


def test_the_hub_takes_a_revision_and_a_path_and_never_picks_among_checkpoints(hub):
    files = {**{f"en/{name}": body for name, body in FILES.items()}, "de/model.pt": OTHER, "de/dict.txt": b"a 1\n"}
    hub.offer_repository("lab/two", files)
    hub.offer_repository("lab/two", {"en/model.pt": OTHER, "x.tar.gz": ARCHIVE}, "refs/pr/1")
    assert "2 checkpoints: en/model.pt, de/model.pt. Name one of them, as in hf://lab/two/en/model.pt" in refusal(
        "inspect", "hf://lab/two"
    )
    assert fetched_from(hub) == set()
    assert torch.equal(open_checkpoint("hf://lab/two/en")[FC1], weight(MODEL))
    assert fetched_from(hub) == {f"en/{name}" for name in FILES}
    assert torch.equal(open_checkpoint("hf://lab/two@refs/pr/1/en/model.pt")[FC1], weight(OTHER))
    assert torch.equal(open_checkpoint("hf://lab/two@refs/pr/1/x.tar.gz/mbart/model.pt")[FC1], weight(MODEL))


@pytest.mark.parametrize("name", ["stored_v1/transformers", "stored_v1/dcp", "stored_5cb2c29/set", "split/nllb_moe"])
def test_the_hub_gives_every_file_of_a_set(name, hub):
    files = {f.name: f.read_bytes() for f in (legacy.DATA / name).iterdir() if f.is_file() and f.name != "reference.pt"}
    hub.offer_repository("lab/set", files)
    local = next((legacy.DATA / name / file for file in files if file.endswith(".pt")), legacy.DATA / name)
    assert "no difference" in tool("diff", "hf://lab/set", local)


def test_the_hubs_bad_answers_are_named(hub):
    hub.offer_repository("lab/lfs", {"model.pt": POINTER, "README.md": b"#"})
    for name, status, code in (
        ("gated", 403, "GatedRepo"),
        ("private", 401, "RepoNotFound"),
        ("lfs/revision/v9", 404, "RevisionNotFound"),
    ):
        hub.offer(f"/api/models/lab/{name}", b"{}", status=status, headers=(("X-Error-Code", code),))
    for link, cause in {
        "lab/gated": "accepted its terms",
        "lab/private": "private and needs a login",
        "lab/lfs@v9": "no such revision",
        "lab/lfs/other.pt": "no such file",
        "lab/lfs": "Git LFS pointer",
        "lab": "is written hf://OWNER",
        "lab/lfs/../x": "is written hf://OWNER",
    }.items():
        assert cause in refusal("inspect", f"hf://{link}")


@pytest.mark.network
def test_a_published_model_is_inspected_and_imported_by_its_name_on_the_hub(tmp_path):
    from safetensors.torch import load_file

    link = "hf://facebook/wav2vec2-base-960h"
    found = json.loads(tool("inspect", link, "--json"))
    assert found["stacks"] == {"encoder": {"layers": 12, "width": 768, "heads": 12}}
    assert (found["family"], found["written_by"], found["vocabularies"][0]["rows"]) == ("speech-ctc", None, 32)
    tool("upgrade", link, "-o", tmp_path / "model.pt")
    theirs = load_file(Path(found["path"], "model.safetensors"))["wav2vec2.encoder.layers.11.attention.q_proj.weight"]
    ours = run(_stock_weight, tmp_path / "model.pt", patches="stock")
    assert torch.equal(ours, theirs)


def _stock_weight(path):
    return zoo.opened(os.fspath(path))[0].w2v_encoder.w2v_model.encoder.layers[11].self_attn.q_proj.weight.detach()


def test_the_hub_gives_all_the_files_that_an_index_lists(hub, tmp_path):
    from support import in_transformers

    in_transformers.loaded(legacy.DATA / "stored_v1" / "transformers").save_pretrained(tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    hub.offer_repository("lab/large", {file.name: file.read_bytes() for file in tmp_path.iterdir() if file.is_file()})
    assert "no difference" in tool("diff", "hf://lab/large", tmp_path / "config.json")


def _from_pretrained(link, address, folder, **keywords):
    from fairseq.models.transformer import TransformerModel

    _point_at(address, folder)
    return training.learned(TransformerModel.from_pretrained(link, **keywords).models[0].state_dict())


def test_from_pretrained_takes_a_file_of_a_repository(hub, tmp_path):
    source = legacy.model("transformer_090_sgd")
    files = {f"de-en/{file.name}": file.read_bytes() for file in source.parent.glob("dict*.txt")}
    hub.offer_repository("lab/several", {**files, "de-en/best.pt": source.read_bytes(), "other/model.pt": OTHER})
    expected = run(training.decoded, source, data=str(source.parent), patches="stock")["weights"]
    for named in ({"checkpoint_file": "best.pt"}, {}):
        found = run(_from_pretrained, "hf://lab/several/de-en", hub.address, tmp_path, **named)
        training.assert_same(found, expected)


@pytest.mark.parametrize("scheme", ["hf", "http"])
def test_a_link_opens_in_a_new_process_with_the_usual_cache(scheme, hub, tmp_path):
    """This process has imported more of each library than the command does."""
    hub.offer_repository("lab/mbart", FILES)
    hub.offer("/mbart.tar.gz", ARCHIVE)
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "usual"), "HF_HOME": str(tmp_path / "home")}
    environment.update(HF_ENDPOINT=hub.address, HF_HUB_DISABLE_TELEMETRY="1")
    del environment["FAIRSEQ_CKPT_UPGRADE_CACHE"]
    link = "hf://lab/mbart" if scheme == "hf" else f"{hub.address}/mbart.tar.gz"
    words = [sys.executable, "-m", "fairseq_ckpt_upgrade", "inspect", link, "--json"]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["vocabularies"][0]["languages"] == legacy.CC25
    assert any((tmp_path / "usual" / "fairseq_ckpt_upgrade").iterdir())
