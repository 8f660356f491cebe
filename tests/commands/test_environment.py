"""What users are told where a package is missing or broken: by `doctor`, and by the job that needs it."""

import shlex
import shutil
import sys

import numpy as np
import pytest
import torch
from support import legacy, training
from support.commands import tool
from support.environments import borrowing, call, succeed

from fairseq_ckpt_upgrade import open_checkpoint

OURS = ["-m", "fairseq_ckpt_upgrade"]
MODEL = legacy.model("mbart_like")


def problems(python, **environment):
    """Each cause that `doctor` names, with its fix."""
    done = call(python, *OURS, "doctor", **environment)
    assert (done.returncode, done.stderr) == (1, "")
    blocks = [block[len("PROBLEM: ") :] for block in done.stdout.split("\n\n") if block.startswith("PROBLEM: ")]
    return dict(block.split("\n  fix: ") for block in blocks)


def test_doctor_finds_nothing_wrong_here():
    printed = tool("doctor")
    assert f"torch {torch.__version__} fairseq 0.12.2 fairscale 0.4.13" in " ".join(printed.split())
    assert "the trainer's load" in " ".join(printed.split())
    assert "skipped" not in printed


def test_doctor_without_fairseq_and_fairscale(tmp_path):
    python = borrowing(tmp_path, "fairseq-", "fairscale") / "bin" / "python"
    next(tmp_path.glob("lib/*/site-packages/fairseq")).unlink()
    found = problems(python)
    assert list(found) == [
        "fairseq is not installed.",
        "fairscale is not installed, and --ddp-backend fully_sharded needs it.",
    ]
    assert f"{python} -m pip install 'pip<24.1' && " in found["fairseq is not installed."]
    assert list(found.values())[1] == f"Run: {python} -m pip install 'fairscale>=0.4.6,<=0.4.13'"


def test_doctor_says_why_fairseq_fails_to_import(tmp_path):
    python = borrowing(tmp_path, "omegaconf") / "bin" / "python"
    ((cause, fix),) = problems(python).items()
    assert cause == "fairseq can't be imported: ModuleNotFoundError: No module named 'omegaconf'"
    assert fix.endswith("-m pip install 'omegaconf<2.1'")
    assert "'pip<24.1'" in fix


def test_doctor_with_the_hook_switched_off():
    (hook, first), (fairseq, second) = problems(sys.executable, FAIRSEQ_CKPT_UPGRADE_STARTUP="0").items()
    assert "switched off by FAIRSEQ_CKPT_UPGRADE_STARTUP=0" in hook
    assert first == "Run: unset FAIRSEQ_CKPT_UPGRADE_STARTUP"
    assert "mutable default" in fairseq
    assert "The start-up hook mends that" in second


@pytest.mark.parametrize("installer", ["pip", "uv", "uvx"])
def test_a_missing_package_gives_a_line_for_this_environment(installer, tmp_path):
    folder = tmp_path / "archive-v0" / "env" if installer == "uvx" else tmp_path / "an env"
    python = borrowing(folder, "torch", "safetensors", *["pip"] * (installer != "pip")) / "bin" / "python"
    done = call(python, *OURS, "export", MODEL, "-o", tmp_path / "dcp", "--to", "dcp")
    expected = {
        "pip": ["Run:", str(python), "-m", "pip", "install", "torch>=2.5"],
        "uv": ["Run:", "uv", "pip", "install", "--python", str(python), "torch>=2.5"],
        "uvx": ["Give", "uvx:", "--with", "torch>=2.5"],
    }
    assert (done.returncode, shlex.split(done.stderr.partition("). ")[2])) == (2, expected[installer])


@pytest.mark.parametrize("installer", ["uv", "uvx"])
def test_the_line_for_fairseqs_omegaconf_names_a_uv_that_takes_it(installer, tmp_path):
    folder = tmp_path / "archive-v0" / "env" if installer == "uvx" else tmp_path / "an env"
    python = borrowing(folder, "omegaconf", "pip") / "bin" / "python"
    (fix,) = problems(python).values()
    words = {"uv": ["pip", "install", "--python", str(python)], "uvx": ["tool", "run", "--with"]}[installer]
    assert shlex.split(fix.partition(": ")[2]) == ["uvx", "uv<0.14", *words, "omegaconf<2.1"]


def test_without_torch_tensors_come_as_arrays_and_safetensors_is_written(tmp_path):
    python = borrowing(tmp_path / "env", "torch", "safetensors") / "bin" / "python"
    succeed(python, *OURS, "export", MODEL, "-o", tmp_path / "out", "--to", "safetensors")
    script = f"""import fairseq_ckpt_upgrade as f, numpy
view, name = f.open_checkpoint({str(tmp_path / "out")!r}), "decoder.layers.0.self_attn.v_proj.weight"
numpy.save({str(tmp_path / "x.npy")!r}, view.numpy(name))
try:
    view[name]
except f.UpgradeError as error:
    print(error)"""
    assert "`numpy(name)` reads a tensor without it" in succeed(python, "-c", script)
    stored = training.read(MODEL)["model"]["decoder.layers.0.self_attn.in_proj_weight"]
    assert np.array_equal(np.load(tmp_path / "x.npy"), stored[64:])


def test_bfloat16_comes_as_float32(tmp_path):
    torch.save({"model": {"w": (stored := torch.randn(3, 2).bfloat16())}}, tmp_path / "x.pt")
    assert np.array_equal(open_checkpoint(tmp_path / "x.pt").numpy("w"), stored.float())


def test_only_the_users_own_code_warns_in_the_tools_output(data, tmp_path):
    folder = shutil.copytree(legacy.ROOT / "user_dir_example", tmp_path / "mine")
    with open(folder / "__init__.py", "a") as code:
        code.write("\nimport warnings; warnings.warn('my own')\n")
    words = [
        "upgrade",
        MODEL,
        "-o",
        tmp_path / "x.pt",
        "--weights-only",
        "--user-dir",
        folder,
        "--",
        *legacy.finetuning(data),
    ]
    done = call(sys.executable, *OURS, *words, *legacy.FSDP)
    assert done.stdout.startswith("convert from")
    assert ["my own" in line for line in done.stderr.splitlines()] == [True, True]
