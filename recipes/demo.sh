#!/bin/bash
# `make demo`: finetune.sh on the tests' tiny mBART, after a try without the plugin. Run it in the repository's root.
source recipes/tiny.env
MODEL=tests/data/mbart_like/model.pt
source recipes/common.sh
mkdir -p "$WORK"
trap 'echo "The demo failed. Its logs are in $WORK."' ERR
set -E
COMMAND="\$ fairseq-train DATA FLAGS --finetune-from-model $MODEL --ddp-backend fully_sharded"

echo "This tiny mBART was saved by a fairseq of 2019. We finetune it under FSDP, on $RANKS CPU ranks."
binarize "$DICT" es_XX zh_CN > "$WORK/data.log" 2>&1

printf '\n1. Stock fairseq fails to load it.\n\n%s\n' "$COMMAND"
TRAINER=recipes/stock_train.py train "$MODEL" > "$WORK/stock.log" 2>&1 || true
grep -m 1 -o 'Unexpected key(s) in state_dict: "[^"]*"' "$WORK/stock.log" | sed 's/$/, .../'
grep -m 1 -o 'Cannot load model parameters from checkpoint .*match\.' "$WORK/stock.log"

printf '\n2. With one more flag it loads, reports what it changed, and trains.\n\n'
printf '%s \\\n    --user-dir fairseq_ckpt_upgrade\n' "$COMMAND"
finetune "$MODEL" > "$WORK/train.log" 2>&1
awk '/ [|] fairseq_ckpt_upgrade [|] finetune / { sub(/.* [|] /, ""); print; told = 1; next } told && /^  / { print; next } { told = 0 }' \
  "$WORK/train.log"
grep -m 1 -o 'done training in .*' "$WORK/train.log"

printf '\n3. The result translates. Its language is a toy one.\n\n'
translate "$WORK/checkpoints/checkpoint_last.pt" es_XX > "$WORK/translate.log" 2>&1
awk -F '\t' '$1 == "S-0" { print "source:      " $2 } $1 == "T-0" { print "reference:   " $2 } $1 == "H-0" { print "translation: " $3 }' \
  "$WORK/translations.es_XX"
grep -o 'BLEU4 = [0-9.]*' "$WORK/translations.es_XX"

printf '\nThe logs are in %s.\n' "$WORK"
