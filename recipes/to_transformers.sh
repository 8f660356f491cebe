#!/bin/bash
# Export a finetuned model. Run it after any finetune, in the same WORK.
# For the tokenizer, set SPM to mbart.cc25.v2's sentence.bpe.model.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade export "$WORK/checkpoints/checkpoint_last.pt" -o "$WORK/transformers" --to transformers \
  ${SPM:+--sentencepiece-model "$SPM"}
