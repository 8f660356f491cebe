"""`make bench`: our jobs beside their peers. docs/performance.md has the method and the current table."""
