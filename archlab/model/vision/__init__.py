"""Images as source tokens."""
