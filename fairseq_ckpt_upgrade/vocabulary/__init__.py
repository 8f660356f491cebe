"""Which symbol each row stands for, and rows matched by symbol."""
