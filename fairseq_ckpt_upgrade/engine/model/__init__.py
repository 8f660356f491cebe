"""What a checkpoint is: its family, task, settings and data files."""
