"""A request's way through the spool, and who is alive to serve it."""
