"""Every op's backends against its reference, on this device and at one model's shapes."""
