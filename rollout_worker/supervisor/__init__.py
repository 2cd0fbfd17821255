"""The worker's main process. It owns the spool, and imports neither torch nor `runner`."""
