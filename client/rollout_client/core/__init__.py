"""Submitting requests, waiting for their records, and checking them."""
