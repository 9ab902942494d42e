"""Running an aten op. `engine.router` picks the module for its kind; most ops go to `by_rule`."""
