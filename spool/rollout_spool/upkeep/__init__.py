"""What may be removed from a spool, and removing it beside live users."""
