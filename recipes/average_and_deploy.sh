#!/bin/bash
# Average the last saves, and convert the result for CTranslate2. Run it after any finetune, in the same WORK.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade average "$WORK/checkpoints" --last "${LAST:-5}" -o "$WORK/mean.pt"
fairseq-ckpt-upgrade export "$WORK/mean.pt" -o "$WORK/release" --to fairseq --plain
ct2-fairseq-converter --model_path "$WORK/release/model.pt" --data_dir "$WORK/release" --output_dir "$WORK/ct2"
