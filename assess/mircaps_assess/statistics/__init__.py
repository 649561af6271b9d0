"""What the tables and the measures add up to: counts, near-duplicates, histograms and intervals."""
