#!/bin/bash
# A job comes back on one GPU more. The command is the same, and it finds its own last save. Needs mbart.cc25.v2.
source "$(dirname "$0")/common.sh"

binarize "$DICT" es_XX zh_CN
finetune "$MODEL" --use-sharded-state --max-epoch 1
RANKS=$((RANKS + 1)) finetune "$MODEL" --use-sharded-state
