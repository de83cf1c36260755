"""Results: their file format and folder, and one definition for each kind of them."""
