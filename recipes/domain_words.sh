#!/bin/bash
# Give your domain's words rows of their own, finetune on raw text, and translate. Needs mbart.cc25.v2.
#   TEXT    here raw text, not tokenized
#   SPM     the model's sentence.bpe.model
#   WORDS   the new words, one a line
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade extend "$MODEL" --words "${WORDS:?}" --sentencepiece "${SPM:?}" -o "$WORK/extended" --weights-only

mkdir -p "$WORK/tokenized"
python - "$WORK/extended/sentencepiece.bpe.model" "$WORK/tokenized" "$TEXT"/{train,valid}.* << 'END'
import pathlib, sys, sentencepiece

tokenizer = sentencepiece.SentencePieceProcessor(sys.argv[1])
for path in map(pathlib.Path, sys.argv[3:]):
    with open(path, encoding="utf-8-sig", newline="\n") as raw:
        with open(pathlib.Path(sys.argv[2], path.name), "w", encoding="utf-8") as pieces:
            for line in raw:
                print(*tokenizer.encode(line.strip(), out_type=str), file=pieces)
END

TEXT=$WORK/tokenized binarize "$WORK/extended/dict.txt" es_XX zh_CN
finetune "$WORK/extended/model.pt"
DECODE="$DECODE --post-process sentencepiece" translate "$WORK/checkpoints/checkpoint_last.pt" es_XX
