"""The routes of `vllm serve` by which other trainers pass weights, over the gateway's own core."""
