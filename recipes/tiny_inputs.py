"""Makes up what three recipes need beyond the tests' tiny models. `python recipes/tiny_inputs.py FOLDER`"""

import random
import shutil
import sys
import wave
from pathlib import Path

import sentencepiece

DATA = Path(__file__).parents[1] / "tests" / "data"
MBART = DATA / "mbart_like"


def raw_text(folder: Path) -> None:
    """The tiny mBART as a model with a tokenizer, and its text with a word that it has never seen."""
    (folder / "text").mkdir(parents=True)
    for path in (MBART / "text").iterdir():
        (folder / "text" / path.name).write_text(path.read_text().replace("w07", "neutrino"))
    (folder / "words.txt").write_text("neutrino\n")
    shutil.copy(MBART / "model.pt", folder)
    pieces = [f"▁{line.split()[0]}" for line in (MBART / "dict.txt").read_text().splitlines()]
    (folder / "dict.txt").write_text("".join(f"{piece} 1\n" for piece in pieces), encoding="utf-8")
    with open(folder / "sentence.bpe.model", "wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the letters of neutrino"]), model_writer=model, user_defined_symbols=pieces,
            model_type="bpe", vocab_size=70, hard_vocab_limit=False, minloglevel=2,
        )  # fmt: skip


def speech(folder: Path) -> None:
    """Noise, with transcripts that have two new letters."""
    folder.mkdir(parents=True)
    for number in range(8):
        with wave.open(str(folder / f"{number}.wav"), "wb") as sound:
            sound.setparams((1, 2, 16000, 0, "NONE", ""))
            sound.writeframes(bytes(random.getrandbits(8) for _ in range(12800)))
    for subset in ("train", "valid"):
        (folder / f"{subset}.tsv").write_text(f"{folder}\n" + "".join(f"{n}.wav\t6400\n" for n in range(8)))
        (folder / f"{subset}.ltr").write_text("B Ä R |\nÖ L |\n" * 4, encoding="utf-8")


def sample(path: Path) -> None:
    words = [line.split()[0] for line in (DATA / "split" / "megatron_2021" / "dict.txt").read_text().splitlines()]
    path.write_text("".join(" ".join(random.choices(words, k=7)) + "\n" for _ in range(8)))


random.seed(0)
top = Path(sys.argv[1]).resolve()
raw_text(top / "raw")
speech(top / "speech")
sample(top / "sample.txt")
