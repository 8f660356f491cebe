# What the recipes for mBART share. Each reads these from the environment:
#   MODEL    the pretrained model.pt, with its dict.txt beside it
#   TEXT     tokenized text: {train,valid}.en_XX-{es_XX,zh_CN}.LANG
#   WORK     a folder for everything that is written
#   RANKS    the number of GPUs (default 2)
#   FLAGS    more flags for fairseq-train, which win over the recipe's
#   DECODE   more flags for fairseq-generate
set -euo pipefail
: "${MODEL:?}" "${TEXT:?}" "${WORK:?}" "${RANKS:=2}" "${FLAGS:=}" "${DECODE:=}"
: "${LANGS:=ar_AR,cs_CZ,de_DE,en_XX,es_XX,et_EE,fi_FI,fr_XX,gu_IN,hi_IN,it_IT,ja_XX,kk_KZ,ko_KR,lt_LT,lv_LV,my_MM,ne_NP,nl_XX,ro_RO,ru_RU,si_LK,tr_TR,vi_VN,zh_CN}"
: "${PAIRS:=en_XX-zh_CN,zh_CN-en_XX,en_XX-es_XX,es_XX-en_XX}"
DICT=$(dirname "$MODEL")/dict.txt
DATA=$WORK/data

binarize() {  # binarize DICTIONARY LANGUAGE...
  for lang in "${@:2}"; do
    [ -e "$DATA/valid.en_XX-$lang.$lang.idx" ] && continue
    fairseq-preprocess --source-lang en_XX --target-lang "$lang" --srcdict "$1" --tgtdict "$1" \
      --trainpref "$TEXT/train.en_XX-$lang" --validpref "$TEXT/valid.en_XX-$lang" --destdir "$WORK/data-$lang"
    mkdir -p "$DATA" && mv "$WORK/data-$lang"/* "$DATA"
  done
  tr , '\n' <<< "$LANGS" > "$DATA/langs.txt"
}

task() {
  TASK=(--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok
    --lang-dict "$DATA/langs.txt" --lang-pairs "$PAIRS"
    --source-dict "$DATA/dict.en_XX.txt" --target-dict "$DATA/dict.en_XX.txt")
}

train() {  # train CHECKPOINT [FLAG...]
  task
  torchrun --standalone --nproc_per_node "$RANKS" --no_python "${TRAINER:-fairseq-train}" "$DATA" \
    --finetune-from-model "$1" --save-dir "$WORK/checkpoints" \
    --arch mbart_large --encoder-normalize-before --decoder-normalize-before --layernorm-embedding \
    "${TASK[@]}" --sampling-method temperature --sampling-temperature 5 \
    --criterion label_smoothed_cross_entropy --label-smoothing 0.2 \
    --optimizer adam --adam-eps 1e-06 --adam-betas '(0.9, 0.98)' \
    --lr-scheduler inverse_sqrt --lr 6e-05 --warmup-updates 2000 --max-update 40000 \
    --dropout 0.3 --attention-dropout 0.1 --max-tokens 1920 --update-freq 2 \
    --ddp-backend fully_sharded --checkpoint-activations --fp16 --no-reshard-after-forward \
    $FLAGS "${@:2}"
}

finetune() {  # finetune CHECKPOINT [FLAG...]
  train "$1" --user-dir fairseq_ckpt_upgrade "${@:2}"
}

translate() {  # translate CHECKPOINT LANGUAGE
  task
  fairseq-generate "$DATA" --user-dir fairseq_ckpt_upgrade --path "$1" "${TASK[@]}" \
    --source-lang en_XX --target-lang "$2" --gen-subset valid --max-tokens 1920 $DECODE > "$WORK/translations.$2"
  tail -n 6 "$WORK/translations.$2"
}
