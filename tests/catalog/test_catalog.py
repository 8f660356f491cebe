"""The engine names no model."""

import ast
import re

from support.legacy import ROOT

PACKAGE = ROOT / "fairseq_ckpt_upgrade"
KNOW_MODELS = {"catalog", "transformers", "ctranslate2", "compat"}
KEY_NAMES = re.compile(
    r"embed_(tokens|positions|out)|sentence_encoder|\bfc[123]\b|(self|encoder)_attn|layer_?norm|lm_head|[qkv]_proj"
    r"|(in|out)_proj|output_projection|adaptive_softmax|classification_heads|w2v_|label_embs|centroids|roberta"
)


def _key_names(path):
    """In code. Comments and docstrings may give examples."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fields = ("value", "id", "attr", "name", "arg", "module")
    texts = (getattr(node, field, None) for node in nodes if node not in prose for field in fields)
    return {match[0] for text in texts if isinstance(text, str) and (match := KEY_NAMES.search(text.lower()))}


def test_only_the_catalog_and_its_like_spell_a_models_names():
    found = {path.relative_to(PACKAGE): names for path in PACKAGE.rglob("*.py") if (names := _key_names(path))}
    assert {path.parts[0] for path in found} >= {"catalog"}
    assert {str(path): names for path, names in found.items() if KNOW_MODELS.isdisjoint(path.parts)} == {}
