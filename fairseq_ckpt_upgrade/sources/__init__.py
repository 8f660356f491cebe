"""From whatever a user names to one whole checkpoint."""
