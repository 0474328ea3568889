"""What a run has measured: for each work, system and measure, one value from each round."""

import json
import statistics
from pathlib import Path


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:#.3g}"


class Results:
    def __init__(self, values=None):
        self.values = values or {}

    @classmethod
    def load(cls, path):
        return cls(json.loads(Path(path).read_text()))

    def save(self, path):
        Path(path).write_text(json.dumps(self.values, indent=1))

    def add(self, work, system, measures):
        for measure, value in measures.items():
            self.values.setdefault(work, {}).setdefault(system, {}).setdefault(measure, []).append(value)
        shown = ", ".join(f"{measure} {number(value)}" for measure, value in measures.items())
        print(f"{work}; {system}: {shown}", flush=True)

    def median(self, work, system, measure):
        return statistics.median(self.values[work][system][measure])

    def tables(self):
        """Markdown: the median, and in brackets the least and the most."""
        for work, systems in self.values.items():
            measures = list({measure: 0 for found in systems.values() for measure in found})
            rows = [
                [system, *(_cell(found.get(measure)) for measure in measures)]
                for system, found in systems.items()
            ]
            yield table([work, *measures], rows)


def table(head, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [head, ["---"] * len(head), *rows])


def _cell(values):
    if not values:
        return ""
    spread = f" ({number(min(values))} to {number(max(values))})" if min(values) < max(values) else ""
    return number(statistics.median(values)) + spread
