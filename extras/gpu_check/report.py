"""Each check's outcome, and the one page that holds them all."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Outcome:
    verdict: Literal["passed", "failed", "measured", "not run"]
    summary: str
    details: str = ""  # Markdown
    left_out: list[str] = field(default_factory=list)


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))


def render(facts: dict[str, str], outcomes: dict[str, Outcome], left_out: list[str]) -> str:
    rows = [[name, outcome.verdict, outcome.summary] for name, outcome in outcomes.items()]
    left_out = left_out + [
        f"{name}: {gap}" for name, outcome in outcomes.items() for gap in outcome.left_out
    ]
    parts = [
        "# GPU check",
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
        table(["check", "verdict", "summary"], rows),
    ]
    if left_out:
        parts += ["## Not checked", "\n".join(f"- {gap}" for gap in left_out)]
    for name, outcome in outcomes.items():
        parts += [f"## {name}", outcome.details] if outcome.details else []
    return "\n\n".join(parts) + "\n"
