"""The built-in networks, one family to a file. `poem_models.registry` lists them."""
