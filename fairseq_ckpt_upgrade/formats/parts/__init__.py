"""Models saved in parts: several checkpoints to one, and back."""
