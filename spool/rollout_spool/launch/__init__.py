"""What it takes to launch a worker. None of it is part of the on-disk protocol."""
