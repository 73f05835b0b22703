"""When a run that reached its last step counts as diverged."""

import math
from collections.abc import Iterable

# A model that has learnt nothing yet scores about the untrained loss, on either side of it.
MARGIN = 1.05


def divergence(val_loss: float, vocab_size: int, first_losses: Iterable[float | None]) -> str | None:
    """Why it has, or None. The loss of its first step may show an untrained model to do worse than chance."""
    known = [loss for loss in first_losses if loss is not None and not math.isnan(loss)]
    untrained = max([math.log(vocab_size), *known])
    if val_loss <= MARGIN * untrained:
        return None
    return f"Its validation loss ended at {val_loss:.3g}, above an untrained model's {untrained:.3g}."
