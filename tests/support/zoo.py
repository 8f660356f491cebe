"""The models of tests/data/zoo: what their old revisions computed, and the same from a model of today."""

import torch
from fairseq import checkpoint_utils

from support.legacy import ZOO

NAMES = sorted(folder.name for folder in ZOO.iterdir())
# It holds no settings of its pretrained model.
PRETRAINED = {"hubert_ctc_2021": ZOO / "hubert_2021" / "model.pt"}


def reference(name, kind):
    stored = torch.load(ZOO / name / "reference.pt")
    return {key[len(kind) + 1 :]: value for key, value in stored.items() if key.startswith(kind)}


def _acoustic(model, source):
    found = {"features": model(source, mask=False, features_only=True)["x"]}
    projected = model.final_proj(found["features"])
    if hasattr(model, "label_embs_concat"):
        clusters = model.label_embs_concat
        return {**found, "label_scores": projected.unflatten(-1, (-1, clusters.shape[1])) @ clusters.T}
    frames = model.layer_norm(model.feature_extractor(source).mT)
    return {**found, "projected": projected, "targets": model.project_q(model.quantizer(frames)["x"])}


def _edits(model, src_tokens, src_lengths, prev_output_tokens):
    memory = model.encoder(src_tokens, src_lengths=src_lengths)
    given = {"normalize": False, "encoder_out": memory, "prev_output_tokens": prev_output_tokens}
    heads = {head: getattr(model.decoder, f"forward_{head}") for head in ("word_ins", "mask_ins", "word_del")}
    return {head: forward(**given)[0] for head, forward in heads.items()}


@torch.no_grad()
def outputs(model, inputs):
    for module in model.eval().modules():
        module.can_use_fastpath = False
    if hasattr(model, "w2v_encoder"):
        return {"logits": model(**inputs, padding_mask=None)["encoder_out"]}
    if hasattr(model, "mask_emb"):
        return _acoustic(model, **inputs)
    if hasattr(model, "models"):
        return {pair: outputs(part, inputs)["logits"] for pair, part in model.models.items()}
    if hasattr(model, "classification_heads"):
        (head,) = model.classification_heads
        classes = model(**inputs, features_only=True, classification_head_name=head)[0]
        return {"classes": classes, "logits": model(**inputs)[0][inputs["src_tokens"] != 1]}
    if not hasattr(model, "encoder"):
        return {"log_probs": model.get_normalized_probs(model.decoder(inputs["src_tokens"]), True, None)}
    if hasattr(model.decoder, "embed_mask_ins"):
        return _edits(model, **inputs)
    return {"logits": model(**inputs)[0]}


def opened(path, **overrides):
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(path)], arg_overrides=overrides)
    return model, task


def gap(model, name):
    """The largest difference from what the old revision computed."""
    found, wanted = outputs(model, reference(name, "input")), reference(name, "output")
    assert found.keys() == wanted.keys()
    return max((found[key] - wanted[key]).abs().max().item() for key in wanted)


def gaps(paths, overrides=None):
    """By name, for the file of each."""
    return {name: gap(opened(path, **(overrides or {}).get(name, {}))[0], name) for name, path in paths.items()}
