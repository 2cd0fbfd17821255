"""A real Slurm and a real Ray, each in namespaces from which no packet or process gets out."""
