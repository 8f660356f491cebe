"""Each file form, to and from a `Checkpoint`."""
