"""Whether intervals cover, and tests reject, as often as they say. Designs and seeds were fixed before any run."""
