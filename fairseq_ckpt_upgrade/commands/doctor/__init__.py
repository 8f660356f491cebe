"""`doctor`: what this environment has, and what would stop training in it."""
