#!/bin/bash
# Go on training a wav2vec 2.0 CTC model on speech that has new letters. Each old letter keeps its row.
# fairseq needs the packages soundfile and editdistance for this.
#   CTC         the finetuned model.pt, with its dict.ltr.txt beside it
#   SPEECH      fairseq's manifests and transcripts: {train,valid}.{tsv,ltr}
#   WORK        a folder for everything that is written
#   RANKS       the number of GPUs (default 2)
#   OVERRIDES   more settings for fairseq-hydra-train, which win over the recipe's
set -euo pipefail
: "${CTC:?}" "${SPEECH:?}" "${WORK:?}" "${RANKS:=2}" "${OVERRIDES:=}"
mkdir -p "$WORK/data"
CTC=$(realpath "$CTC") WORK=$(realpath "$WORK")  # hydra runs in a folder of its own

# The old letters, then those that only the transcripts have. Any order would do.
cp "$SPEECH"/{train,valid}.{tsv,ltr} "$WORK/data"
awk '{ sub(/\r$/, "") } NR == FNR { seen[$1]; print; next }
  { for (n = 1; n <= NF; n++) if (!($n in seen)) { seen[$n]; print $n, 1 } }' \
  "$(dirname "$CTC")/dict.ltr.txt" "$SPEECH/train.ltr" > "$WORK/data/dict.ltr.txt"

flags=$(fairseq-ckpt-upgrade inspect "$CTC" --flags)
mapfile -t MODEL < <(xargs -n 1 <<< "$flags")
torchrun --standalone --nproc_per_node "$RANKS" --no_python fairseq-hydra-train "${MODEL[@]}" \
  common.user_dir=fairseq_ckpt_upgrade checkpoint.finetune_from_model="$CTC" checkpoint.save_dir="$WORK/checkpoints" \
  task.data="$WORK/data" criterion=ctc optimizer=adam lr_scheduler=fixed 'optimization.lr=[0.00003]' \
  optimization.max_update=20000 dataset.max_tokens=1280000 hydra.run.dir="$WORK" \
  distributed_training.distributed_world_size="$RANKS" distributed_training.ddp_backend=fully_sharded $OVERRIDES
