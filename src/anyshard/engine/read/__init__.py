"""Reading: from a source's stored shards, through a load plan, to verified blocks."""
