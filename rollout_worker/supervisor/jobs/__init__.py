"""Claimed requests, from their weights to their records."""
