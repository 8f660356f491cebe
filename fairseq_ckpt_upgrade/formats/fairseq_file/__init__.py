"""fairseq's dictionary, in one file or in shards."""
