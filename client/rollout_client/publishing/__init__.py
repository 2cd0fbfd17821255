"""Writing a trainer's weights into the spool."""
