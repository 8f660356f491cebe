"""Kills, interrupts, full disks and rivals, in real processes: an output is whole, or absent."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from support import legacy
from support.commands import refusal, tool, tool_on_two_ranks

SET = legacy.DATA / "stored_v1" / "run.pt"

# Runs the tool, and does `action` at the n-th time that it opens, renames or removes a file in the output's folder.
SCRIPT = """
import os, resource, signal, sys
from fairseq_ckpt_upgrade.cli import main
folder, count, action = sys.argv[1], int(sys.argv[2]), sys.argv[3]
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
def audit(event, arguments):
    global count
    if event in ("open", "os.rename", "os.remove", "os.mkdir") and str(arguments[0]).startswith(folder):
        count -= 1
        if count == 0:
            exec(action)
sys.addaudithook(audit)
sys.exit(main(sys.argv[4:]))
"""


def start(folder, count, action, *words):
    arguments = [sys.executable, "-c", SCRIPT, folder, str(count), action, *map(str, words)]
    return subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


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
        process = start(folder, count, f"signal.raise_signal(signal.{signal_name})", *reshard(folder, 2))
        assert "Traceback" not in process.communicate()[1]
        if process.returncode == 0:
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
    process = start(tmp_path, 1, "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", *words)
    message = process.communicate()[1]
    assert (process.returncode, "can't be written" in message, "Traceback" in message) == (2, True, False), message
    assert (contents(tmp_path), len(os.listdir(tmp_path))) == (before, len(before))


def test_two_runs_with_one_output_do_not_interleave(tmp_path):
    first = start(tmp_path, 7, "print(flush=True); input()", *reshard(tmp_path, 3))
    first.stdout.readline()
    assert "another run is writing it" in refusal(*reshard(tmp_path, 2))
    first.communicate("\n")
    assert "all 3 shards" in tool("verify", tmp_path / "x.pt")


def test_an_input_that_shrinks_publishes_nothing(tmp_path):
    source, folder = legacy.lone_copy("mbart_like", tmp_path / "in"), tmp_path / "out"
    process = start(folder, 1, f"os.truncate({str(source)!r}, 200000)", "upgrade", source, "-o", folder / "x.pt")
    assert "it changed while it was being read" in process.communicate()[1]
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
