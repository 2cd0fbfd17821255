"""The engine process. It takes commands from a pipe, and knows no spool."""
