"""OpenAI's wire format, which the gateway and batch files share."""
