"""Multi-turn rollouts, whose sampled tokens are never tokenized again."""
