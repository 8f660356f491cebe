"""Kills, interrupts, full disks and rivals, in real processes: an output is whole, or absent."""

import itertools
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest
from support import legacy
from support.commands import in_this_process, refusal, tool, tool_on_two_ranks
from support.processes import launch

SET = legacy.DATA / "stored_v1" / "run.pt"


def _disturbed(folder, count, action, words):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    points = itertools.count(1)

    def audit(event, arguments):
        if event in ("open", "os.rename", "os.remove", "os.mkdir") and str(arguments[0]).startswith(folder):
            if next(points) == count:
                action()

    sys.addaudithook(audit)
    return in_this_process(words)


def disturbed(folder, count, action, *words):
    """The tool, with `action` at the n-th time that it opens, renames or removes a file in `folder`. None if killed."""
    ((_, done),), (log,) = launch(_disturbed, (str(folder), count, action, list(map(str, words))), {}, 1, None)
    assert "Traceback" not in log + (done.err if done else "")
    return done


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def reshard(folder, count):
    return ["reshard", SET, "-o", folder / "x.pt", "--world-size", count, "--force"]


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
def test_at_every_point_of_a_forced_write(signal_name, tmp_path):
    tool(*reshard(tmp_path / "old", 3))
    tool(*reshard(tmp_path / "new", 2))
    old, new, folder = contents(tmp_path / "old"), contents(tmp_path / "new"), tmp_path / "out"
    for count in range(1, 100):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        done = disturbed(folder, count, partial(signal.raise_signal, signal.Signals[signal_name]), *reshard(folder, 2))
        if done and done.status == 0:
            break
        if contents(folder) not in (old, new):
            assert signal_name == "SIGKILL"
            refusal("verify", folder / "x.pt")
            assert "it exists" in refusal(*reshard(folder, 2)[:-1]) or contents(folder) == new
            assert contents(folder) in (old, new)  # the next run put the old set back
        tool(*reshard(folder, 2))
        assert (contents(folder), len(os.listdir(folder))) == (new, 2)
    assert count > 12


@pytest.mark.parametrize("form", ["file", "shards", "safetensors", "dcp", "fairseq"])
def test_a_full_disk_leaves_the_old_output(form, tmp_path):
    words = {"file": ["merge", SET, "-o", tmp_path / "x.pt", "--force"], "shards": reshard(tmp_path, 2)}
    words = words.get(form, ["export", SET, "-o", tmp_path, "--to", form, "--force"])
    tool(*words)
    before = contents(tmp_path)
    done = disturbed(tmp_path, 1, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (9000, 9000)), *words)
    assert (done.status, "can't be written" in done.err) == (2, True), done
    assert (contents(tmp_path), len(os.listdir(tmp_path))) == (before, len(before))


def _rival(folder):
    words = [sys.executable, "-m", "fairseq_ckpt_upgrade", *map(str, reshard(folder, 2))]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    print(f"The rival ended with {done.returncode}: {done.stderr}")


def test_two_runs_with_one_output_do_not_interleave(tmp_path):
    output = disturbed(tmp_path, 7, partial(_rival, tmp_path), *reshard(tmp_path, 3)).out
    assert re.search("The rival ended with 2: .*another run is writing it", output)
    assert "all 3 shards" in tool("verify", tmp_path / "x.pt")


def test_an_input_that_shrinks_publishes_nothing(tmp_path):
    source, folder = legacy.lone_copy("mbart_like", tmp_path / "in"), tmp_path / "out"
    done = disturbed(folder, 1, partial(os.truncate, source, 200000), "upgrade", source, "-o", folder / "x.pt")
    assert "it changed while it was being read" in done.err
    assert os.listdir(folder) == []


def test_inputs_are_never_replaced_and_outputs_only_with_force(tmp_path):
    source = legacy.lone_copy("mbart_like", tmp_path)
    (tmp_path / "link.pt").symlink_to(source)
    before = contents(tmp_path)
    for flags in (["-o", source], ["-o", tmp_path / "link.pt"], ["-o", tmp_path / "x.pt", "--report", source]):
        assert "it is an input" in refusal("upgrade", source, *flags, "--force")
    assert "it is an input" in refusal(
        "export", source, "-o", tmp_path, "--to", "fairseq", "--force", "--from-dict", legacy.MBART / "dict.txt"
    )
    assert contents(tmp_path) == before
    tool("upgrade", source, "-o", tmp_path / "x.pt")
    assert "pass --force" in refusal("upgrade", source, "-o", tmp_path / "x.pt")
    assert "pass --force" in refusal("upgrade", source, "-o", tmp_path / "x.pt", "--dry-run")


def test_a_refusal_under_torchrun_ends_every_rank_and_publishes_nothing(tmp_path):
    for path in SET.parent.glob("run-shard*.pt"):
        data = bytearray(path.read_bytes())
        data[data.index(b"/data/0") + 300] ^= "shard1" in path.name
        (tmp_path / path.name).write_bytes(data)
    done = tool_on_two_ranks("reshard", tmp_path / "run.pt", "-o", tmp_path / "out" / "x.pt", "--world-size", 4)
    assert done.returncode not in (0, -signal.SIGKILL)
    assert "run-shard1.pt: it is damaged" in done.stderr
    assert os.listdir(tmp_path / "out") == []
