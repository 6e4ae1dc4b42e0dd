"""Data sets: finding them, decoding their images, holding them and augmenting batches."""
