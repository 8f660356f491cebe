import gc
import os
import platform
import sys
import tempfile

import pytest

# Imported before fairseq, so that this process stays unpatched: whatever loads through fairseq runs in its own.
assert "fairseq" not in sys.modules
import fairseq_ckpt_upgrade  # noqa: E402, F401

_CACHE = tempfile.TemporaryDirectory()
os.environ["FAIRSEQ_CKPT_UPGRADE_CACHE"] = _CACHE.name
if platform.machine() == "x86_64":
    # CTranslate2's default on AMD's CPUs has no int16, and without VNNI its int8 overflows on tiny random models.
    os.environ["CT2_USE_MKL"] = "1"

pytest.register_assert_rewrite("support")

from support import legacy  # noqa: E402
from support.commands import fairseq  # noqa: E402
from support.processes import run  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and fairseq
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def binarize(tmp_path_factory):
    def make(dictionary, text=legacy.MBART / "text"):
        folder = tmp_path_factory.mktemp("data")
        for language in ("es_XX", "zh_CN"):
            (folder / "dict.en_XX.txt").unlink(missing_ok=True)
            fairseq(
                "preprocess", "-s", "en_XX", "-t", language, "--srcdict", dictionary, "--tgtdict", dictionary,
                "--trainpref", text / f"train.en_XX-{language}", "--validpref", text / f"valid.en_XX-{language}",
                "--destdir", folder,
            )  # fmt: skip
        return folder

    return make


@pytest.fixture(scope="session")
def data(binarize):
    """The tiny mBART's text, binarized."""
    return binarize(legacy.MBART / "dict.txt")


@pytest.fixture(scope="session")
def stock():
    """The tiny mBART's weights, as stock fairseq loads them."""
    from support import training

    return run(training.decoded, legacy.model("mbart_like"), data=str(legacy.MBART), patches="stock")["weights"]
