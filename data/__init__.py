"""This package turns files into augmented samples. It is private: see docs/python.md."""
