"""Acting and learning with any agent: the pure steps, and the classes that compile them."""
