#!/bin/bash
# Join a sharded run's save into one file, and translate with it. Run it after other_gpu_count.sh, in the same WORK.
source "$(dirname "$0")/common.sh"

fairseq-ckpt-upgrade merge "$WORK/checkpoints/checkpoint_last.pt" -o "$WORK/merged.pt" --weights-only
translate "$WORK/merged.pt" es_XX
