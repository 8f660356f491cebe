"""Identifies a model, plans its conversion, and writes it into a live model or to files."""
