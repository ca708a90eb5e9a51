"""OpenAI's API, with the rerank route that Jina and Cohere made usual."""
