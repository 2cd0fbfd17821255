"""The commands that watch a spool: status, top and metrics."""
