"""The engine process, as its supervisor sees it."""
