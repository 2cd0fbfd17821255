"""The commands for whoever runs a spool: status, top, metrics, doctor and gc."""
