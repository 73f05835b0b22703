"""What a run would cost, worked out on fake tensors: no GPU and no weights."""
