#!/bin/bash
# A 12+3-layer student: the whole encoder, and the decoder's first, middle and last layers. Needs mbart.cc25.v2.
source "$(dirname "$0")/common.sh"

binarize "$DICT" es_XX zh_CN
finetune "$MODEL" --decoder-layers-to-keep "${KEEP:-0,6,11}"
