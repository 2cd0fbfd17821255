"""The shared filesystem: its tricks, the spool's folders, and noticing changes in them."""
