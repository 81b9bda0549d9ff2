"""matplotlib, imported only when a picture is drawn."""

from collections.abc import Mapping
from typing import Any

from jaxopt2.core import extras


def axes(ax: Any) -> Any:
    if ax is not None and not hasattr(ax, "plot"):
        raise TypeError(f"ax must be a matplotlib Axes, got {ax!r}: give other options by keyword")
    return (
        extras.optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax
    )


def plain(text: Any) -> str:
    """A user's text, safe from being read as mathtext."""
    return str(text).replace("$", r"\$")


def legend(ax: Any, *drawn: Any) -> None:
    """A legend that keeps its earlier entries, and labels that start with an underscore."""
    earlier = getattr(ax.get_legend(), "entries", [])
    labelled = ax.get_legend_handles_labels()[0]
    handles = list(dict.fromkeys([*earlier, *labelled, *drawn]))
    if handles:
        box = ax.legend(handles, ["label"] * len(handles), edgecolor="none")
        for sample in box.get_lines():  # the faint dots of a cloud would be lost in the legend
            sample.set(alpha=1, markersize=6)
        for text, handle in zip(box.get_texts(), handles):
            text.set_text(handle.get_label())
        box.entries = handles


def labelled(items: Any) -> list[tuple[str | None, Any]]:
    """(label, item) pairs from one item, a list of them, or a dict."""
    if not isinstance(items, Mapping | list | tuple):
        return [(None, items)]
    if not items:
        raise ValueError("there is nothing to plot")
    pairs = items.items() if isinstance(items, Mapping) else ((f"#{i}", item) for i, item in enumerate(items))
    return [(plain(label), item) for label, item in pairs]
