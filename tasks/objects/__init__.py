"""What the task `instances` needs: flows from objects, objects from flows, and their scores."""
