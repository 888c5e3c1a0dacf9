"""One file for each family, with its layers and the settings that it reads."""
