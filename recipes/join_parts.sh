#!/bin/bash
# Join a language model that was saved in tensor-parallel parts, and score text with the ordinary model that results.
#   PARTS    any one of its files, their folder, or the downloaded archive
#   SAMPLE   tokenized text
#   WORK     a folder for everything that is written
#   DECODE   more flags for fairseq-eval-lm
set -euo pipefail
: "${PARTS:?}" "${SAMPLE:?}" "${WORK:?}" "${DECODE:=}"

fairseq-ckpt-upgrade merge "$PARTS" -o "$WORK/whole/model.pt" --weights-only --plain
fairseq-ckpt-upgrade verify "$WORK/whole/model.pt"
fairseq-preprocess --only-source --srcdict "$WORK/whole/dict.txt" --testpref "$SAMPLE" --destdir "$WORK/sample"
fairseq-eval-lm "$WORK/sample" --user-dir fairseq_ckpt_upgrade --path "$WORK/whole/model.pt" --batch-size 2 $DECODE
