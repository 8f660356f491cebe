#!/bin/bash
# Give the text's unknown symbols rows, each the mean of the pieces that spell it. Needs mbart.cc25.v2, and text from
# a tokenizer that emits those symbols: `extend --words FILE --sentencepiece MODEL` writes one.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade extend "$MODEL" --corpus "$TEXT"/train.* --new-rows pieces -o "$WORK/extended" --weights-only
binarize "$WORK/extended/dict.txt" es_XX zh_CN
finetune "$WORK/extended/model.pt"
