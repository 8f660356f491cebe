"""A model folder for CTranslate2, written through that library's own specification classes."""
