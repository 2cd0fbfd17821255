"""This worker among its peers: heartbeats, sharing the work, and taking over from the dead."""
