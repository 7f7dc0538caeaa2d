"""Writing models that run without unite, and running such files."""
