"""The workers, which run the model: the fused decoder, and transformers' own forward."""
