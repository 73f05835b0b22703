"""The needle test as a picture."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from hydralm.evaluation.needle import Cell


def heat_map(cells: Sequence[Cell], seq_len: int) -> Figure:
    """Accuracy, and beside it the loss, which still tells apart the cells of a model that finds nothing."""
    lengths, depths = (sorted({cell[axis] for cell in cells}) for axis in (0, 1))
    figure = Figure(figsize=(2 * (2 + 0.6 * len(lengths)), 1.6 + 0.4 * len(depths)), layout="constrained")
    panels = (
        ("accuracy", "Needles found", "{:.0%}", "viridis", 1.0),
        ("loss", "Loss of the answer, in nats", "{:.1f}", "viridis_r", max(cell.loss for cell in cells)),
    )
    for axes, (field, title, form, colours, top) in zip(figure.subplots(1, 2), panels, strict=True):
        values = np.empty((len(depths), len(lengths)))
        for cell in cells:
            values[depths.index(cell.depth), lengths.index(cell.length)] = getattr(cell, field)
        image = axes.imshow(values, cmap=colours, vmin=0, vmax=top, aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            is_light = image.to_rgba(np.array(value))[1] > 0.6  # green rises steadily along viridis
            axes.text(
                column, row, form.format(value), ha="center", va="center", color="k" if is_light else "w"
            )
        if 0 < (trained := sum(length <= seq_len for length in lengths)) < len(lengths):
            axes.axvline(trained - 0.5, color="w", linestyle="--")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
        axes.set(
            title=title, xlabel=f"length in tokens (trained at {seq_len:,})", ylabel="depth of the needle"
        )
    return figure
