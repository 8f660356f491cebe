"""The value that flows through the engine."""
