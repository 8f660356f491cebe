"""Facts about fairseq's models and tasks, as data."""
