"""Weights on disk: their ids, manifests, deltas and pins."""
