"""Training on several ranks, which `sharding.materialise` applies from outside the model."""
