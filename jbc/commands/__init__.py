"""One orchestrating function for each command, and the steps that the commands share."""
