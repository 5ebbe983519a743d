"""The data pipeline: files and generated tasks -> text rows -> tokens -> examples -> batches."""
