"""This package has the camera, and what follows from a camera and a depth map."""
