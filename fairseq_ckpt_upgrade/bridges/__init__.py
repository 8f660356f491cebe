"""Other libraries' names and configurations."""
