"""Using a trained model: loading it, predicting, scoring and exporting."""
