"""Between chat messages and the tokens of a conversation that is never tokenized twice."""
