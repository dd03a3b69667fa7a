"""The local store: records (Actions' results), blobs (their files) and memos, with its locks and pruning."""
