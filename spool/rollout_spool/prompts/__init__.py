"""From chat messages and images to tokens, alike on both sides of the spool."""
