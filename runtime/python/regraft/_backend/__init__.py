"""The backend for Dynamo: from a model's call to its rewritten step."""
