"""What the tests share. Nothing here computes an expected value with the package's own code."""
