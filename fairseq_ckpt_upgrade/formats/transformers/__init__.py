"""A transformers folder, both ways."""
