"""Plain loops over the libraries that a user would take in place of a recipe. They use nothing of Plainloop."""
