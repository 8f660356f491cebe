#!/bin/bash
# Add Portuguese, which starts from Spanish's row, and keep only the languages in use.
# Needs mbart.cc25.v2, and TEXT for en_XX-pt_XX.
LANGS=en_XX,es_XX,pt_XX PAIRS=en_XX-pt_XX,en_XX-es_XX
source "$(dirname "$0")/common.sh"

binarize "$DICT" es_XX pt_XX
finetune "$MODEL" --upgrade-copy-rows pt_XX=es_XX
