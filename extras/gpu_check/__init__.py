"""Checks on a GPU what the project's own tests can only check on a CPU. It needs no Hub."""
