"""Training. `launch.train` sets a run up, and `loop.run_steps` is the loop."""
