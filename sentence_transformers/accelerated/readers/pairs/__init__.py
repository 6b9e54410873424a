"""Reading training pairs and passages, and finding the columns that hold them."""
