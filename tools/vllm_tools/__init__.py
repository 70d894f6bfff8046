"""Programs that run inside a build or an image. They use the standard library and `packaging` only."""
