"""From a command line and YAML files to a recipe's validated `Config`."""
