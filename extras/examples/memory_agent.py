"""An agent that knows only the `openai` client. It tells the model a word, and asks for it back."""

import re

from openai import OpenAI

WORDS = "apple river tiger candle window garden silver pencil winter bridge button forest"


def run(client: OpenAI, word: str) -> float:
    """The reward is 1 for the word alone, and less for each word beside it."""
    messages = [{"role": "system", "content": "Be brief."}]
    for question in (f"My word is {word}.", "What is my word?"):
        messages.append({"role": "user", "content": question})
        response = client.chat.completions.create(model="policy", messages=messages, max_tokens=6)
        messages.append(response.choices[0].message)
    said = re.findall(r"\w+", messages[-1].content.lower())
    return 1 / len(said) if word in said else 0.0
