"""Markdown tables."""

from collections.abc import Mapping


def markdown(corner: str, columns: Mapping[str, Mapping[str, object]]) -> str:
    """The first column names the rows. A cell that another column lacks is left empty."""
    rows = [
        [name, *(str(column.get(name, "")) for column in columns.values())]
        for name in next(iter(columns.values()))
    ]
    lines = [[corner, *columns], ["---"] * (len(columns) + 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
