"""This package reads the pixels of images: from files, pages, videos and arrays."""
