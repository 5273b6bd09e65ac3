"""Where a model's first weights come from, and how to build one that no rank could hold."""
