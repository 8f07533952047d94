"""One front end for each framework. `anyshard.state.frontend` says what they provide."""
