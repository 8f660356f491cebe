"""What `torch.save` writes, without torch."""
