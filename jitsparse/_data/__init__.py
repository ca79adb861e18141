"""What the rows are: fields, tables, datasets and joins."""
