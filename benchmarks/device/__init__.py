"""Arrays on the accelerator, beside the peers on the same machine's CPU."""
