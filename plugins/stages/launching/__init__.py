"""`submit train`: from a model file to a pipeline, and from its tasks to the model."""
