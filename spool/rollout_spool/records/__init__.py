"""Requests and results, and how they are encoded."""
