"""One module per kernel: its public function, reference, launcher and layout rule."""
