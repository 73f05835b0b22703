"""Using a trained model: loading it, sampling text from it, and scoring it on a corpus."""
