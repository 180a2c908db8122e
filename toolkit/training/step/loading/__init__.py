"""How a data set's samples become batches on the device: by index or from a stream, here or in workers."""
