"""Settings, experiment files and recipes. The Python names are private: see docs/python.md."""
