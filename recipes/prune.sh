#!/bin/bash
# Cut the vocabulary to what the text uses, then finetune the smaller model. Needs mbart.cc25.v2.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade prune "$MODEL" --corpus "$TEXT"/train.* "$TEXT"/valid.* -o "$WORK/pruned" --weights-only
binarize "$WORK/pruned/dict.txt" es_XX zh_CN
finetune "$WORK/pruned/model.pt"
