"""How rows become batches: their order, the pass, collation, workers and transfer."""
