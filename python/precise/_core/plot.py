"""What all plots share. matplotlib is optional, and is imported when one is drawn."""

from typing import Any

FINE, FAULTY, GUIDE = "tab:blue", "tab:red", "grey"  # Of points, and of lines to compare with.


def subplots(caller: str, rows: int = 1, columns: int = 1, *, height: float = 5) -> tuple[Any, Any]:
    """A new figure and its axes, always in two dimensions. Each row is `height` inches high."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(f"{caller} needs matplotlib: pip install matplotlib") from error
    return pyplot.subplots(
        rows, columns, figsize=(10, height * rows), squeeze=False, layout="constrained"
    )


def literal(text: str) -> str:
    """`text` for a title or a label, where two dollar signs would start mathematics."""
    return text.replace("$", r"\$")
