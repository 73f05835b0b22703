"""What a run keeps on disk: its folder and checkpoints, and how it is resumed or loaded."""
