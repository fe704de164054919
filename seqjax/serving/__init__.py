"""`seqjax serve`: a model behind OpenAI's API, and a page to try it in."""
