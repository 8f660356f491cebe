"""What transformers computes from a folder, under the names of the references. As a script, in release 4."""

import json
import os
import subprocess
import sys

import torch
import transformers

RELEASE_4 = os.environ.get("TRANSFORMERS4", os.path.join(sys.prefix, "transformers4"))
_FLOAT32 = {"torch_dtype" if transformers.__version__.startswith("4.") else "dtype": torch.float32}
# Its own filterbank serves. torchaudio's wheel can't be imported beside a torch that is built for CPUs.
transformers.utils.is_speech_available = lambda: False


def loaded(folder, strict=True):
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, info = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **_FLOAT32)
    assert not (strict and any(info.values())), info
    return model


@torch.no_grad()
def outputs(model, inputs):
    name = type(model).__name__
    if name.endswith("CTC"):
        return {"logits": model(inputs["source"]).logits.transpose(0, 1)}
    if name.endswith("PreTraining"):
        found, features = model(inputs["source"]), model.wav2vec2(inputs["source"])[0]
        return {"features": features, "projected": found.projected_states, "targets": found.projected_quantized_states}
    if "source" in inputs:
        return {"features": model(inputs["source"])[0]}
    source = inputs["src_tokens"]
    if name.endswith("CausalLM"):
        return {"logits": model(source).logits}
    if name.endswith("Classification"):
        return {"classes": model(source, attention_mask=source.ne(1)).logits}
    if source.dim() == 2:  # fairseq pads on the left, and transformers' tokenizers on the right
        source = source.gather(1, source.eq(1).int().argsort(dim=1, stable=True))
    real = source.ne(1) if source.dim() == 2 else torch.arange(source.shape[1]) < inputs["src_lengths"][:, None]
    return {"logits": model(source, attention_mask=real.long(), decoder_input_ids=inputs["prev_output_tokens"]).logits}


def in_release_4(translator, lines, experts, reference):
    """The pipeline's translations, and the other model's largest difference from the reference."""
    path = os.pathsep.join([RELEASE_4, os.environ["PYTHONPATH"]])
    words = [sys.executable, __file__, json.dumps([str(translator), lines, str(experts), str(reference)])]
    done = subprocess.run(words, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _main(translator, lines, experts, reference):
    assert transformers.__version__.startswith("4."), f"no transformers 4 is in {RELEASE_4}. Run make."
    translations = [each["translation_text"] for each in transformers.pipeline("translation", translator)(lines)]
    wanted = torch.load(reference)
    gap = outputs(loaded(experts), wanted["inputs"])["logits"] - wanted["logits"]
    print(json.dumps([translations, gap[wanted["inputs"]["prev_output_tokens"] != 1].abs().max().item()]))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
