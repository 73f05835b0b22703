"""What every layer of hydralm may use. It imports nothing else of ours."""
