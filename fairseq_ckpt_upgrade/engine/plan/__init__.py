"""Fits a checkpoint to a target."""
