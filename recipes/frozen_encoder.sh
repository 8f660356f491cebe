#!/bin/bash
# Finetune with the encoder's layers frozen. Needs mbart.cc25.v2.
# A flat parameter is frozen whole or not at all, so each layer must be its own unit: --checkpoint-activations does that.
source "$(dirname "$0")/common.sh"

binarize "$DICT" es_XX zh_CN
finetune "$MODEL" --user-dir "$(dirname "$0")/frozen" --arch mbart_frozen_encoder
