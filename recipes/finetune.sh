#!/bin/bash
# Finetune mBART under FSDP, then translate. Needs mbart.cc25.v2: model.pt and dict.txt.
source "$(dirname "$0")/common.sh"

binarize "$DICT" es_XX zh_CN
finetune "$MODEL"
translate "$WORK/checkpoints/checkpoint_last.pt" es_XX
