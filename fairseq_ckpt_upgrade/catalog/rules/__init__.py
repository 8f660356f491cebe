"""Old names to today's, by built-in rules and users' hooks."""
