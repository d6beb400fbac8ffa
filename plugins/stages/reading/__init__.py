"""Reading users' tables and feature matrices, in the forms in which people and their programs save them."""
