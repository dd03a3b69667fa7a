"""The local store: records, blobs and memos, and the locks and pruning that keep it sound."""
