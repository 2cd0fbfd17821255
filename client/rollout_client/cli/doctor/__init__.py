"""Checks to run before a long job. Each failure says what to do about it."""
