"""What a run stores: its folder, its checkpoints and its config, and choosing among them."""
