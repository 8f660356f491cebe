"""Installs outside the checkout. Each environment borrows this one's torch and fairseq, but not our hook or package."""

import os
import shutil

import pytest
from support import legacy, training
from support.environments import borrowing, succeed
from support.legacy import ROOT


@pytest.fixture
def environment(tmp_path):
    return borrowing(tmp_path / "env", "ckpt_upgrade")


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(
        ROOT / "fairseq_ckpt_upgrade", folder / "fairseq_ckpt_upgrade", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.network)])
def test_install_train_and_uninstall(route, environment, source, data, tmp_path):
    python, pip = environment / "bin" / "python", [environment / "bin" / "python", "-m", "pip", "-q"]
    if route == "wheel":
        succeed(*pip, "wheel", "--no-index", "--no-deps", "--no-build-isolation", source, "-w", tmp_path)
        succeed(*pip, "install", "--no-index", "--no-deps", *tmp_path.glob("*.whl"))
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "test"],
        ):
            succeed("git", *words, cwd=source)
        succeed(*pip, "install", "--no-deps", f"git+file://{source}")  # pip downloads what builds it
    shutil.rmtree(source)
    words = [
        *legacy.finetuning(data),
        *legacy.FSDP,
        "--finetune-from-model",
        legacy.model("mbart_like"),
        "--max-update",
        1,
    ]
    output = succeed(python, "-m", "fairseq_cli.train", *words, "--user-dir", "fairseq_ckpt_upgrade", cwd=tmp_path)
    assert training.logged(output, "num_updates") == ["1"]
    assert "mbart_large" in succeed(environment / "bin" / "fairseq-ckpt-upgrade", "inspect", legacy.model("mbart_like"))
    watching = "import sys; print(any(hasattr(finder, 'fairseq_ckpt_upgrade') for finder in sys.meta_path))"
    assert [succeed(python, "-c", watching, FAIRSEQ_CKPT_UPGRADE_STARTUP=value) for value in "10"] == [
        "True\n",
        "False\n",
    ]
    succeed(*pip, "uninstall", "-y", "fairseq_ckpt_upgrade", cwd=tmp_path)
    assert [name for _, folders, files in os.walk(environment) for name in folders + files if "ckpt" in name] == []


def test_the_package_works_by_its_path_uninstalled(environment, source, data, tmp_path):
    """On Python 3.11 and later stock fairseq can't be imported, so there the hook is started by hand."""
    start = (
        f"exec(open('{source}/fairseq_ckpt_upgrade/plugin/compat/_fairseq_ckpt_upgrade_startup.py').read()); "
        "_allow_dataclass_defaults()"
    )
    words = [
        *legacy.finetuning(data),
        "--finetune-from-model",
        legacy.model("mbart_like"),
        "--max-update",
        1,
        "--no-save",
    ]
    script = f"{start}; from fairseq_cli.train import cli_main; cli_main()"
    output = succeed(
        environment / "bin" / "python",
        "-c",
        script,
        *words,
        "--user-dir",
        source / "fairseq_ckpt_upgrade",
        cwd=tmp_path,
    )
    assert "rule split-fused-attention" in output
