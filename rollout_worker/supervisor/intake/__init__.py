"""From files in the queue to claimed jobs."""
