"""How Dynamo traces a model. All of this uses its private interfaces."""
