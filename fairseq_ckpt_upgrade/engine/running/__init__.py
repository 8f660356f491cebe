"""Runs two models on the same input, each in its own library, and compares what they compute."""
