"""From a folder of labelled pictures to batches: formats, catalog, plan, loaders."""
