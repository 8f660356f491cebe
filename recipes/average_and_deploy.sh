#!/bin/bash
# Average the last saves, and convert the result for CTranslate2. Run it after any finetune, in the same WORK.
# To check it on raw text, set SPM to mbart.cc25.v2's sentence.bpe.model.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade average "$WORK/checkpoints" --last "${LAST:-5}" -o "$WORK/mean.pt"
fairseq-ckpt-upgrade export "$WORK/mean.pt" -o "$WORK/ct2" --to ctranslate2 --check ${SPM:+--sentencepiece-model "$SPM"}
