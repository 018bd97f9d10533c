"""One runnable DALI pipeline for each workload. Each file stands alone, so it can be copied."""
