"""The OpenAI-style HTTP endpoint: for `jaxrl serve`, and for agents that a run trains."""
