"""The `Engine` interface, and one folder for each built-in engine."""
