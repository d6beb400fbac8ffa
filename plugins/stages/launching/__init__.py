"""`submit train`: turning a model file into a pipeline, and starting the model in that pipeline's tasks."""
