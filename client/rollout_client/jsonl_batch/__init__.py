"""`rollout-spool batch`: a file of prompts in, a file of samples out."""
