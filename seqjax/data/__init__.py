"""Files to records, records to shards, shards to batches. Knows no model or task."""
