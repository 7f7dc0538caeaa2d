"""The `unite` command. Each subcommand calls the public function of its name, and prints."""
