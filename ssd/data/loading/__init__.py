"""From a catalog to batches: the plan, and the executors that give it pixels."""
